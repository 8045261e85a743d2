#include "quantize/tuning/grids.h"

#include "kernels/cpu/simd_rounding.h"

namespace switchyard::quantize {
namespace {

using namespace formats;

constexpr double kSmallestScale = kernels::simd::IntegerGrid::kSmallestScale;
constexpr double kSmallestHalf = kernels::simd::IntegerGrid::kSmallestHalf;
constexpr double kLargestHalf = kernels::simd::IntegerGrid::kLargestHalf;
constexpr double kTiny = 1e-30;

// Exactly `value`, with the gradient of `x`.
Tensor straight_through(const Tensor& x, const Tensor& value) {
  return value.detach() + (x - x.detach());
}

Tensor as_half(const Tensor& size, double smallest) {
  return size.detach().clamp(smallest, kLargestHalf).to(at::kHalf).to(at::kFloat);
}

Tensor with_sign_of(const Tensor& x, const Tensor& size) { return at::where(x < 0, -size, size); }

bool is_float(Grid grid) { return grid == Grid::kFp8 || grid == Grid::kMx || grid == Grid::kNvfp4; }
bool is_signed(Grid grid) { return grid == Grid::kSymmetric || grid == Grid::kQ6K; }
double largest_float(int64_t bits) { return bits == 4 ? kLargestE2m1 : kLargestE4m3; }

// A K-quant's groups count their sizes in units that they share, from `least` to `most`.
std::pair<Tensor, Tensor> counts_and_unit(const Tensor& size_CJ1, int64_t least, int64_t most) {
  const Tensor unit_C11 = as_half(size_CJ1.detach().amax(1, true) / most, kSmallestHalf);
  return {(size_CJ1.detach() / unit_C11).round().clamp(least, most), unit_C11};
}

// Levels run from -limit to limit - 1. The step takes the sign that puts the extreme weight on the
// longer side.
Scales signed_scales(const Encoding& encoding, const Tensor& low, const Tensor& high) {
  const Tensor ideal = at::where(high < -low, -low, -high) / (int64_t{1} << (encoding.bits - 1));
  if (encoding.grid == Grid::kSymmetric) {
    const Tensor stored = with_sign_of(ideal, as_half(ideal.abs(), kSmallestScale));
    return {.step = straight_through(ideal, stored), .scales = stored};
  }
  const auto [size, unit] = counts_and_unit(ideal.abs(), 1, 127);
  const Tensor count = with_sign_of(ideal, size);
  return {.step = straight_through(ideal, count * unit), .scales = count, .outer_scales = unit};
}

Scales unsigned_scales(const Encoding& encoding, const Tensor& low, const Tensor& high) {
  const int64_t top = (int64_t{1} << encoding.bits) - 1;
  const Tensor ideal = (high - low) / top;
  if (encoding.grid == Grid::kQ4K) {
    const auto [count, unit] = counts_and_unit(ideal, 1, 63);
    const auto [depth, depth_unit] = counts_and_unit(-low, 0, 63);
    return {straight_through(ideal, count * unit),
            straight_through(low, -(depth * depth_unit)),
            {},
            count,
            depth,
            unit,
            depth_unit};
  }
  const Tensor stored = as_half(ideal, kSmallestScale);
  const Tensor step = straight_through(ideal, stored);
  if (encoding.grid == Grid::kQ41) {
    const Tensor floor = -as_half(-low, 0);
    return {step, straight_through(low, floor), {}, stored, floor};
  }
  const Tensor exact = -low / step;
  const Tensor zero = exact.detach().round().clamp(0, top);
  return {step, {}, straight_through(exact, zero), stored, zero};
}

Scales float_scales(const Encoding& encoding, const Tensor& size, const Tensor& largest_C11) {
  const Tensor ideal = size / largest_float(encoding.bits);
  if (encoding.grid == Grid::kFp8) {
    const Tensor stored = ideal.detach().clamp_min(1 / (kLargestE4m3 * 512));
    return {.step = straight_through(ideal, stored), .scales = stored};
  }
  if (encoding.grid == Grid::kMx) {
    const Tensor power =
        size.detach().clamp_min(kTiny).log2().floor() - (encoding.bits == 4 ? 2 : 8);
    return {.step = straight_through(ideal, power.exp2()), .scales = power + 127};
  }
  const Tensor gain = (largest_C11.clamp_min(1e-20) / (kLargestE4m3 * kLargestE2m1)).reciprocal();
  const Tensor stored = round_to_floats((ideal.detach() * gain).clamp_min(0x1p-9), 8);
  return {.step = straight_through(ideal, stored / gain), .scales = stored, .outer_scales = gain};
}

Tensor float_levels(int64_t bits, const Tensor& x, const Tensor& offset) {
  const Tensor exact = x + offset * float_spacing(x.detach(), bits);
  const Tensor inside = exact.detach().abs() < largest_float(bits);
  return straight_through(at::where(inside, exact, 0.0), round_to_floats(exact.detach(), bits));
}

}  // namespace

Scales find_scales(const Encoding& encoding, const Tensor& low_CJ1, const Tensor& high_CJ1,
                   const Tensor& largest_C11) {
  if (is_float(encoding.grid))
    return float_scales(encoding, at::where(high_CJ1 < -low_CJ1, -low_CJ1, high_CJ1), largest_C11);
  return (is_signed(encoding.grid) ? signed_scales : unsigned_scales)(encoding, low_CJ1, high_CJ1);
}

Tensor find_levels(const Encoding& encoding, const Scales& scales, const Tensor& weight_CJG,
                   const Tensor& offset_CJG, bool ends_learn) {
  const Tensor x = (scales.floor.defined() ? weight_CJG - scales.floor : weight_CJG) / scales.step;
  if (is_float(encoding.grid)) return float_levels(encoding.bits, x, offset_CJG);
  const int64_t lowest = is_signed(encoding.grid) ? -(int64_t{1} << (encoding.bits - 1)) : 0;
  const int64_t highest = lowest + (int64_t{1} << encoding.bits) - 1;
  const auto shifted = [&](const Tensor& y) { return scales.zero.defined() ? y + scales.zero : y; };

  const Tensor exact = x + offset_CJG;
  const Tensor nearest = shifted(exact.detach().round()).detach();
  const int64_t margin = ends_learn ? 1 : 0;
  const Tensor inside = (nearest > lowest - margin) & (nearest < highest + margin);
  const Tensor code =
      straight_through(at::where(inside, shifted(exact), 0.0), nearest.clamp(lowest, highest));
  return scales.zero.defined() ? code - scales.zero : code;
}

Tensor codes_of_levels(const Encoding& encoding, const Scales& scales, const Tensor& level_CJG) {
  const Grid grid = encoding.grid;
  const Tensor codes = is_float(grid)          ? encode_floats(level_CJG, encoding.bits)
                       : is_signed(grid)       ? level_CJG + (1 << (encoding.bits - 1))
                       : scales.zero.defined() ? level_CJG + scales.zero
                                               : level_CJG;
  return codes.to(at::kByte);
}

QuantizedWeight encode(const Encoding& encoding, const Scales& scales, const Tensor& codes_CJG) {
  const Grid grid = encoding.grid;
  const auto as = [](const Tensor& x, at::ScalarType type) { return x.defined() ? x.to(type) : x; };
  const at::ScalarType scale_type = grid == Grid::kFp8                        ? at::kFloat
                                    : grid == Grid::kNvfp4                    ? at::kFloat8_e4m3fn
                                    : grid == Grid::kMx || grid == Grid::kQ4K ? at::kByte
                                    : grid == Grid::kQ6K                      ? at::kChar
                                                                              : at::kHalf;
  return {.scheme = {encoding},
          .codes = codes_CJG,
          .scales = scales.scales.to(scale_type),
          .zeros = as(scales.zeros, grid == Grid::kQ41 ? at::kHalf : at::kByte),
          .outer_scales = as(scales.outer_scales, grid == Grid::kNvfp4 ? at::kFloat : at::kHalf),
          .outer_zeros = as(scales.outer_zeros, at::kHalf)};
}

}  // namespace switchyard::quantize
