#include "formats/npy_layout.h"

#include <unistd.h>

#include <bit>
#include <charconv>
#include <cstring>
#include <fstream>

#include "base/error.h"
#include "base/text.h"

namespace switchyard::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kMaxNpyHeaderBytes = 10'000;  // numpy.load's own limit.

// The header is a Python dictionary. Returns the text between `open` and `close` after `key`.
std::string_view field(std::string_view header, std::string_view key, std::string_view open,
                       std::string_view close, const std::string& name) {
  const size_t begin = header.find_first_of(open, header.find(':', header.find(key)));
  const size_t end = begin == std::string::npos ? begin : header.find_first_of(close, begin + 1);
  require(end != std::string::npos, "{} has no {} in its header", name, key);
  return header.substr(begin + 1, end - begin - 1);
}

bool is_one_of(char letter, std::string_view letters) {
  return letters.find(letter) != std::string::npos;
}

}  // namespace

NpyLayout parse_npy(std::string_view bytes, const std::string& name) {
  require(!bytes.empty(), "{} is empty", name);
  require(!bytes.starts_with("version https:"), "{} is a Git LFS pointer; run `git lfs pull`",
          name);
  require(bytes.size() >= 12 && bytes.starts_with(kNpyMagic) && bytes[6] >= 1 && bytes[6] <= 3,
          "{} is not a NumPy array file; write it with numpy.save", name);
  const size_t length_bytes = bytes[6] == 1 ? 2 : 4;
  size_t length = 0;
  std::memcpy(&length, bytes.data() + 8, length_bytes);
  const size_t start = 8 + length_bytes + length;
  require(start <= bytes.size(), "{} is truncated inside its header", name);
  require(length <= kMaxNpyHeaderBytes, "{} has a header of {} bytes; the limit is {}", name,
          length, kMaxNpyHeaderBytes);
  const std::string_view header = bytes.substr(8 + length_bytes, length);

  const std::string_view type = field(header, "descr", "'\"", "'\"", name);
  require(type.size() == 3 && is_one_of(type[1], "iu") && is_one_of(type[2], "1248") &&
              is_one_of(type[0], type[2] == '1' ? "|<>" : "<"),
          "{} holds '{}'; token ids must be little-endian integers", name, repair_utf8(type));
  const int64_t width = type[2] - '0';

  const std::string_view shape = field(header, "shape", "(", ")", name);
  const char* shape_end = std::to_address(shape.end());
  uint64_t count = 0;
  const auto [rest, error] = std::from_chars(std::to_address(shape.begin()), shape_end, count);
  const bool flat = std::string_view(rest, shape_end).find_first_not_of("L, ") == std::string::npos;
  require(error == std::errc() && flat, "{} has shape ({}); token ids must be a 1-D array", name,
          repair_utf8(shape));
  const size_t present = (bytes.size() - start) / width;
  require(count <= present, "{} is truncated: it has {} of its {} values", name, present, count);
  require(start + count * width == bytes.size(),
          "{} has data after its {} values; save one array per file", name, count);
  return {width, type[1] == 'i', static_cast<int64_t>(count), start};
}

std::string npy_header(const NpyLayout& layout) {
  constexpr size_t kLength = 118;  // With the 10 bytes before it, a multiple of 64.
  const std::string dictionary = fmt::format(
      "{{'descr': '{}{}{}', 'fortran_order': False, 'shape': ({},), }}",
      layout.width == 1 ? '|' : '<', layout.is_signed ? 'i' : 'u', layout.width, layout.count);
  std::string bytes(kNpyMagic);
  bytes += {'\1', '\0', static_cast<char>(kLength), '\0'};
  return bytes + fmt::format("{:{}}\n", dictionary, kLength - 1);
}

NpyWriter::NpyWriter(const fs::path& path, int64_t vocab_size)
    : path_(path),
      partial_(path.parent_path() /
               fmt::format(".{}.partial-{}", path.filename().string(), getpid())),
      file_(partial_),
      layout_(vocab_size <= 1 << 16 ? NpyLayout{2, false} : NpyLayout{4, true}),
      buffer_(npy_header(layout_)) {}

NpyWriter::~NpyWriter() {
  std::error_code ignored;
  fs::remove(partial_, ignored);
}

void NpyWriter::append(std::span<const int32_t> ids) {
  if (layout_.width == 4) {
    buffer_.append(reinterpret_cast<const char*>(ids.data()), ids.size_bytes());
  } else {
    const size_t start = buffer_.size();
    buffer_.resize(start + 2 * ids.size());
    for (size_t i = 0; i < ids.size(); ++i) std::memcpy(&buffer_[start + 2 * i], &ids[i], 2);
  }
  layout_.count += std::ssize(ids);
  if (buffer_.size() >= 1 << 20) flush();
}

void NpyWriter::flush() {
  file_.write(buffer_);
  buffer_.clear();
}

void NpyWriter::finish() {
  flush();
  std::fstream start(partial_, std::ios::in | std::ios::out | std::ios::binary);
  if (!(start << npy_header(layout_) << std::flush))
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
  file_.sync();
  fs::rename(partial_, path_);
}

}  // namespace switchyard::formats
