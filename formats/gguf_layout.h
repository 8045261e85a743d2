// The header of a GGUF file of version 3, written and read without LibTorch.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace switchyard::formats {

// How a tensor is stored: each row is a whole number of blocks.
struct GgufType {
  std::string_view name;
  uint32_t id;
  int64_t block_weights;
  int64_t block_bytes;

  bool operator==(const GgufType&) const = default;
};

inline constexpr GgufType kGgufF32{"F32", 0, 1, 4};
inline constexpr GgufType kGgufF16{"F16", 1, 1, 2};
inline constexpr GgufType kGgufQ40{"Q4_0", 2, 32, 18};
inline constexpr GgufType kGgufQ41{"Q4_1", 3, 32, 20};
inline constexpr GgufType kGgufQ80{"Q8_0", 8, 32, 34};
inline constexpr GgufType kGgufQ4K{"Q4_K", 12, 256, 144};
inline constexpr GgufType kGgufQ6K{"Q6_K", 14, 256, 210};
inline constexpr GgufType kGgufTypes[] = {kGgufF32, kGgufF16, kGgufQ40, kGgufQ41,
                                          kGgufQ80, kGgufQ4K, kGgufQ6K};

using GgufValue = std::variant<uint32_t, float, bool, std::string, std::vector<int32_t>,
                               std::vector<float>, std::vector<std::string>, std::vector<bool>>;
using GgufMetadata = std::vector<std::pair<std::string, GgufValue>>;

struct GgufEntry {
  int64_t row_bytes() const { return sizes.back() / type.block_weights * type.block_bytes; }
  int64_t bytes() const;

  std::string name;
  GgufType type;
  std::vector<int64_t> sizes;  // Outermost first, as in LibTorch. The file has them reversed.
  size_t offset = 0;           // In the file. Only parse_gguf() sets it.
};

// All that comes before the first tensor. Each tensor is then followed by its gguf_padding().
std::string gguf_header(const GgufMetadata& metadata, const std::vector<GgufEntry>& entries);
std::string gguf_padding(size_t bytes);

// `bytes` is the whole file, and `name` is for errors. The tensors come in the file's order, and
// fill it exactly, but for their padding.
std::vector<GgufEntry> parse_gguf(std::string_view bytes, const std::string& name);

}  // namespace switchyard::formats
