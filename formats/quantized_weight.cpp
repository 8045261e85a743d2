#include "formats/quantized_weight.h"

namespace switchyard::formats {
namespace {

Tensor e2m1_magnitudes(at::Device device) {
  return at::tensor({0.F, 0.5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F}).to(device);
}

}  // namespace

Tensor encode_floats(const Tensor& values, int64_t bits) {
  if (bits == 8) return values.to(at::kFloat8_e4m3fn).view(at::kByte);
  const Tensor index = at::bucketize(values.abs().contiguous(), e2m1_magnitudes(values.device()));
  return (index + 8 * (values < 0)).to(at::kByte);
}

Tensor decode_floats(const Tensor& codes, int64_t bits) {
  if (bits == 8) return codes.view(at::kFloat8_e4m3fn).to(at::kFloat);
  const Tensor magnitudes = e2m1_magnitudes(codes.device());
  return at::cat({magnitudes, -magnitudes}).take(codes.to(at::kLong));
}

Tensor float_spacing(const Tensor& x, int64_t bits) {
  const Tensor size = x.abs();
  if (bits == 8) return (size / 12).clamp_min(0x1p-9);
  return at::where(size < 2, 0.5, at::where(size < 4, 1.0, at::full_like(size, 2)));
}

Tensor round_to_floats(const Tensor& x, int64_t bits) {
  if (bits == 8) return x.clamp(-kLargestE4m3, kLargestE4m3).to(at::kFloat8_e4m3fn).to(at::kFloat);
  const Tensor spacing = float_spacing(x, bits);
  return ((x / spacing).round() * spacing).clamp(-kLargestE2m1, kLargestE2m1);
}

Tensor QuantizedWeight::dequantize() const {
  const Encoding& encoding = scheme.weights;
  const int64_t rows = codes.size(-2);
  const int64_t inputs = codes.size(-1);
  const int64_t height = encoding.height(rows);
  const int64_t width = encoding.width(inputs);
  const auto wide = [](const Tensor& x) { return x.to(at::kFloat); };
  // Whole groups get dimensions of their own, over which their scales broadcast.
  const bool is_whole = rows % height == 0 && inputs % width == 0;
  const auto per_weight = [&](const Tensor& x_RC) {
    if (is_whole) return wide(x_RC).unsqueeze(-1).unsqueeze(-3);
    const Tensor x_NC = wide(x_RC).repeat_interleave(height, -2).narrow(-2, 0, rows);
    return x_NC.repeat_interleave(width, -1).narrow(-1, 0, inputs);
  };
  const auto with_outer = [&](const Tensor& inner_NC, const Tensor& outer_NS) {
    return per_weight(wide(inner_NC) *
                      wide(outer_NS).repeat_interleave(kSuperBlock / encoding.group_size, -1));
  };
  const bool is_float =
      encoding.grid == Grid::kFp8 || encoding.grid == Grid::kMx || encoding.grid == Grid::kNvfp4;
  Tensor weights = is_float ? decode_floats(codes, encoding.bits) : wide(codes);
  const Tensor x =
      is_whole ? weights.unflatten(-1, {-1, width}).unflatten(-3, {-1, height}) : weights;
  switch (encoding.grid) {
    case Grid::kSymmetric:
      x.sub_(1 << (encoding.bits - 1)).mul_(per_weight(scales));
      break;
    case Grid::kAsymmetric:
      x.sub_(per_weight(zeros)).mul_(per_weight(scales));
      break;
    case Grid::kFp8:
      x.mul_(per_weight(scales));
      break;
    case Grid::kMx:
      x.mul_(per_weight((wide(scales) - 127).exp2()));
      break;
    case Grid::kNvfp4:
      x.mul_(per_weight(wide(scales) / outer_scales));
      break;
    case Grid::kQ41:
      x.mul_(per_weight(scales)).add_(per_weight(zeros));
      break;
    case Grid::kQ4K:
      x.mul_(with_outer(scales, outer_scales)).sub_(with_outer(zeros, outer_zeros));
      break;
    case Grid::kQ6K:
      x.sub_(32).mul_(with_outer(scales, outer_scales));
      break;
  }
  return weights;
}

}  // namespace switchyard::formats
