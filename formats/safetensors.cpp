#include "formats/safetensors.h"

#include <c10/util/accumulate.h>

#include <bit>

#include "base/error.h"
#include "base/json.h"
#include "formats/mapped_tensor.h"

namespace switchyard::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The reference implementation's limit.

struct TypeName {
  std::string_view name;
  at::ScalarType dtype;
};
constexpr TypeName kTypes[] = {{"F64", at::kDouble},    {"F32", at::kFloat}, {"F16", at::kHalf},
                               {"BF16", at::kBFloat16}, {"I64", at::kLong},  {"I32", at::kInt},
                               {"I16", at::kShort},     {"I8", at::kChar},   {"U8", at::kByte},
                               {"BOOL", at::kBool}};

uint64_t natural(const nlohmann::json& value, const std::string& source) {
  require(value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX,
          "{} has a size or offset that is not a natural number", source);
  return value.get<uint64_t>();
}

Tensor read_entry(const std::shared_ptr<MappedFile>& file, size_t data_start,
                  const nlohmann::json& entry, const std::string& source) {
  const auto has_list = [&](const char* key) {
    return entry.contains(key) && entry[key].is_array();
  };
  require(has_list("shape") && has_list("data_offsets") && entry["data_offsets"].size() == 2 &&
              entry.contains("dtype") && entry["dtype"].is_string(),
          "{} lacks a dtype, a shape or two data_offsets", source);
  const std::string type_name = entry["dtype"];
  const auto* type = std::ranges::find(kTypes, type_name, &TypeName::name);
  require(type != std::end(kTypes), "{} has type {}, which is not supported yet", source,
          type_name);

  std::vector<int64_t> shape;
  int64_t extent = static_cast<int64_t>(at::elementSize(type->dtype));  // Skips empty dimensions.
  for (const auto& size : entry["shape"]) {
    shape.push_back(static_cast<int64_t>(natural(size, source)));
    require(!__builtin_mul_overflow(extent, std::max<int64_t>(shape.back(), 1), &extent),
            "{} is impossibly large", source);
  }
  const uint64_t bytes = std::ranges::count(shape, 0) > 0 ? 0 : extent;
  const uint64_t begin = natural(entry["data_offsets"][0], source);
  const uint64_t end = natural(entry["data_offsets"][1], source);
  require(begin <= end && end - begin == bytes, "{} spans bytes {} to {}, but {}{} needs {}",
          source, begin, end, type_name, shape, bytes);
  require(end <= file->bytes().size() - data_start,
          "{} ends at byte {}, but the file has {}: it is truncated", source, data_start + end,
          file->bytes().size());
  return mapped_tensor(file, data_start + begin, shape, type->dtype);
}

}  // namespace

std::map<std::string, Tensor> read_safetensors(const fs::path& path) {
  const auto file = std::make_shared<MappedFile>(path);
  const std::string_view bytes = file->bytes();
  require(!bytes.starts_with("version https:"), "{} is a Git LFS pointer; run `git lfs pull`",
          path.string());
  uint64_t length = 0;
  require(bytes.size() >= sizeof length, "{} is empty or truncated", path.string());
  std::memcpy(&length, bytes.data(), sizeof length);
  require(length <= kMaxHeaderBytes, "{} is not a safetensors file", path.string());
  require(length <= bytes.size() - sizeof length, "{} is truncated inside its header",
          path.string());

  const auto header =
      parse_json_object(bytes.substr(sizeof length, length), "the header of " + path.string());
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    tensors[name] =
        read_entry(file, sizeof length + length, entry, path.string() + ": tensor " + name);
  }
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, std::vector<TensorEntry> entries)
    : file_(path), entries_(std::move(entries)) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t offset = 0;
  for (const auto& [name, dtype, shape] : entries_) {
    const auto* type = std::ranges::find(kTypes, dtype, &TypeName::dtype);
    TORCH_CHECK(type != std::end(kTypes), "safetensors cannot hold ", name, " as ", dtype);
    const uint64_t end = offset + c10::multiply_integers(shape) * at::elementSize(dtype);
    header[name] = {{"dtype", type->name}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  const uint64_t length = text.size();
  file_.write({reinterpret_cast<const char*>(&length), sizeof length});
  file_.write(text);
}

void SafetensorsWriter::write(const Tensor& tensor) {
  const TensorEntry& entry = entries_.at(next_++);
  TORCH_CHECK(tensor.sizes() == entry.shape, entry.name, " was declared with shape ",
              at::IntArrayRef(entry.shape), " but has ", tensor.sizes());
  const Tensor host = tensor.detach().to(at::kCPU, entry.dtype).contiguous();
  file_.write(bytes_of(host));
}

void SafetensorsWriter::finish() {
  TORCH_CHECK(next_ == entries_.size(), "wrote ", next_, " of ", entries_.size(), " tensors");
  file_.sync();
}

void write_safetensors(const fs::path& path, const std::map<std::string, Tensor>& tensors) {
  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    entries.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  // Widest first, so that every tensor is aligned for readers that map the file.
  std::ranges::stable_sort(entries, std::greater(),
                           [](const TensorEntry& entry) { return at::elementSize(entry.dtype); });
  SafetensorsWriter writer(path, entries);
  for (const TensorEntry& entry : entries) writer.write(tensors.at(entry.name));
  writer.finish();
}

}  // namespace switchyard::formats
