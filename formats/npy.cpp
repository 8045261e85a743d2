#include "formats/npy.h"

#include <charconv>

#include "base/error.h"
#include "base/text.h"
#include "formats/mapped_tensor.h"

namespace switchyard::formats {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

struct TypeName {
  std::string_view name;
  at::ScalarType dtype;
};
constexpr TypeName kTypes[] = {{"|u1", at::kByte},   {"|i1", at::kChar},  {"<i2", at::kShort},
                               {"<u2", at::kUInt16}, {"<i4", at::kInt},   {"<u4", at::kUInt32},
                               {"<i8", at::kLong},   {"<u8", at::kUInt64}};

// The header is a Python dictionary. Returns the text between `open` and `close` after `key`.
std::string_view field(std::string_view header, std::string_view key, char open, char close,
                       const std::string& name) {
  const size_t begin = header.find(open, header.find(':', header.find(key)));
  const size_t end = begin == std::string_view::npos ? begin : header.find(close, begin + 1);
  require(end != std::string_view::npos, "{} has no {} in its header", name, key);
  return header.substr(begin + 1, end - begin - 1);
}

}  // namespace

at::Tensor read_npy(const fs::path& path) {
  const auto file = std::make_shared<MappedFile>(path);
  const std::string_view bytes = file->bytes();
  const std::string name = path.string();
  require(!bytes.empty(), "{} is empty", name);
  require(bytes.size() >= 12 && bytes.starts_with(kMagic) && bytes[6] >= 1 && bytes[6] <= 3,
          "{} is not a NumPy array file; write it with numpy.save", name);
  const size_t length_bytes = bytes[6] == 1 ? 2 : 4;
  size_t length = 0;
  std::memcpy(&length, bytes.data() + 8, length_bytes);
  const size_t start = 8 + length_bytes + length;
  require(start <= bytes.size(), "{} is truncated inside its header", name);
  const std::string_view header = bytes.substr(8 + length_bytes, length);

  const std::string_view descr = field(header, "descr", '\'', '\'', name);
  const auto* type = std::ranges::find(kTypes, descr, &TypeName::name);
  require(type != std::end(kTypes), "{} holds '{}'; token ids must be little-endian integers", name,
          repair_utf8(descr));

  const std::string_view shape = field(header, "shape", '(', ')', name);
  const char* shape_end = std::to_address(shape.end());
  uint64_t count = 0;
  const auto [rest, error] = std::from_chars(std::to_address(shape.begin()), shape_end, count);
  const bool flat = std::string_view(rest, shape_end).find_first_not_of("L, ") == std::string::npos;
  require(error == std::errc() && flat, "{} has shape ({}); token ids must be a 1-D array", name,
          repair_utf8(shape));
  const size_t present = (bytes.size() - start) / at::elementSize(type->dtype);
  require(count <= present, "{} is truncated: it has {} of its {} values", name, present, count);
  require(count == present, "{} has data after its {} values; save one array per file", name,
          count);
  return mapped_tensor(file, start, {static_cast<int64_t>(count)}, type->dtype);
}

void write_npy(const fs::path& path, const at::Tensor& values) {
  const auto* type = std::ranges::find(kTypes, values.scalar_type(), &TypeName::dtype);
  TORCH_CHECK(type != std::end(kTypes) && values.dim() == 1, "write_npy takes 1-D integers, not ",
              values.dtype(), values.sizes());
  constexpr size_t kHeaderBytes = 118;  // With the 10 before it, a multiple of 64.
  const std::string dictionary = fmt::format(
      "{{'descr': '{}', 'fortran_order': False, 'shape': ({},), }}", type->name, values.numel());
  std::string bytes(kMagic);
  bytes += {'\1', '\0', static_cast<char>(kHeaderBytes), '\0'};
  bytes += fmt::format("{:{}}\n", dictionary, kHeaderBytes - 1);
  bytes += bytes_of(values.cpu().contiguous());
  write_file(path, bytes);
}

}  // namespace switchyard::formats
