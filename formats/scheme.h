// The ways in which a layer's numbers can be rounded, whatever file holds them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace switchyard::formats {

// What a code stands for. QuantizedWeight gives the formulas.
enum class Grid : uint8_t {
  kSymmetric,   // Integers around the middle code.
  kAsymmetric,  // Integers around each group's own zero.
  kFp8,         // E4M3.
  kMx,          // E2M1 at 4 bits and E4M3 at 8, times a power of two.
  kNvfp4,       // E2M1, times an E4M3 scale, over one scale for the tensor.
  kQ41,         // GGUF's Q4_1,
  kQ4K,         // Q4_K
  kQ6K,         // and Q6_K. Its Q4_0 and Q8_0 are symmetric, in groups of 32.
};

inline constexpr int64_t kWholeRow = -1;
inline constexpr int64_t kWholeTensor = 0;
inline constexpr int64_t kSuperBlock = 256;  // The inputs that share a K-quant's outer scale.

struct Encoding {
  Grid grid = Grid::kSymmetric;
  int64_t bits = 4;
  int64_t group_size = 128;  // Consecutive inputs with one scale, kWholeRow or kWholeTensor.
  int64_t group_rows = 1;    // Of a weight: the outputs that share those scales.

  // Of one group, in a matrix of `rows` by `inputs`.
  int64_t width(int64_t inputs) const;
  int64_t height(int64_t rows) const;
  // With the scales and zeros.
  double bits_per_weight(int64_t rows, int64_t inputs) const;
  bool is_integer() const { return grid == Grid::kSymmetric || grid == Grid::kAsymmetric; }

  auto operator<=>(const Encoding&) const = default;
};

struct Scheme {
  Encoding weights;
  // Unset, they stay float. A row is a token. Their scales are found on the fly, except those for a
  // whole tensor, which are calibrated.
  std::optional<Encoding> inputs;

  bool has_input_scale() const;  // A calibrated one.
  // As in W4A16G128, W2A16G32 asym, NVFP4 or GGUF:Q6_K. Unlike schemes have unlike names.
  std::string name() const;

  auto operator<=>(const Scheme&) const = default;
};

// Takes auto-round's names, in any case, and WbAaGg for any integers.
std::optional<Scheme> find_scheme(std::string_view name);
std::string list_schemes();

}  // namespace switchyard::formats
