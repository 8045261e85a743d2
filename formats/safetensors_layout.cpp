#include "formats/safetensors_layout.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/json.h"

namespace switchyard::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The reference implementation's limit.
constexpr size_t kMaxDimensions = 16;

struct Type {
  std::string_view name;
  int64_t width;
};
constexpr Type kTypes[] = {{"F64", 8},     {"F32", 4},     {"F16", 2},    {"BF16", 2}, {"I64", 8},
                           {"I32", 4},     {"I16", 2},     {"I8", 1},     {"U8", 1},   {"BOOL", 1},
                           {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}};

uint64_t natural(const nlohmann::json& value, const std::string& source) {
  require(value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX,
          "{} has a size or offset that is not a natural number", source);
  return value.get<uint64_t>();
}

StoredTensor read_entry(const std::string& name, const nlohmann::json& entry, size_t data_start,
                        const std::string& source) {
  const auto has_list = [&](const char* key) {
    return entry.contains(key) && entry[key].is_array();
  };
  require(has_list("shape") && has_list("data_offsets") && entry["data_offsets"].size() == 2 &&
              entry.contains("dtype") && entry["dtype"].is_string(),
          "{} lacks a dtype, a shape or two data_offsets", source);
  const std::string type_name = entry["dtype"];
  const auto* type = std::ranges::find(kTypes, type_name, &Type::name);
  require(type != std::end(kTypes), "{} has type {}, which is not supported yet", source,
          type_name);
  require(entry["shape"].size() <= kMaxDimensions, "{} has more than {} dimensions", source,
          kMaxDimensions);

  std::vector<int64_t> shape;
  int64_t extent = type->width;  // Skips empty dimensions.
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
  return {name, type_name, std::move(shape), data_start + begin, bytes};
}

}  // namespace

std::vector<StoredTensor> parse_safetensors(std::string_view bytes, const std::string& name) {
  require(!bytes.starts_with("version https:"), "{} is a Git LFS pointer; run `git lfs pull`",
          name);
  uint64_t length = 0;
  require(bytes.size() >= sizeof length, "{} is empty or truncated", name);
  std::memcpy(&length, bytes.data(), sizeof length);
  require(length <= kMaxHeaderBytes, "{} is not a safetensors file", name);
  require(length <= bytes.size() - sizeof length, "{} is truncated inside its header", name);

  const auto header =
      parse_json_object(bytes.substr(sizeof length, length), "the header of " + name);
  size_t end = sizeof length + length;
  std::vector<StoredTensor> tensors;
  for (const auto& [key, entry] : header.items()) {
    if (key != "__metadata__")
      tensors.push_back(read_entry(key, entry, end, name + ": tensor " + key));
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.offset, tensor.bytes);
  });
  for (const StoredTensor& tensor : tensors) {
    require(tensor.offset == end,
            "{}: tensor {} starts at byte {}, but what is before it ends at {}", name, tensor.name,
            tensor.offset, end);
    end += tensor.bytes;
    require(end <= bytes.size(),
            "{}: tensor {} ends at byte {}, but the file has {}: it is truncated", name,
            tensor.name, end, bytes.size());
  }
  require(end == bytes.size(), "{} has {} bytes after its last tensor", name, bytes.size() - end);
  return tensors;
}

}  // namespace switchyard::formats
