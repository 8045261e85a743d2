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
  const auto wide = [](const Tensor& x) { return x.to(at::kFloat); };
  const auto per_weight = [&](const Tensor& x_RC) {
    const Tensor x_NC = wide(x_RC).repeat_interleave(encoding.height(rows), -2).narrow(-2, 0, rows);
    return x_NC.repeat_interleave(encoding.width(inputs), -1).narrow(-1, 0, inputs);
  };
  const auto with_outer = [&](const Tensor& inner_NC, const Tensor& outer_NS) {
    return per_weight(wide(inner_NC) *
                      wide(outer_NS).repeat_interleave(kSuperBlock / encoding.group_size, -1));
  };
  switch (encoding.grid) {
    case Grid::kSymmetric:
      return (wide(codes) - (1 << (encoding.bits - 1))) * per_weight(scales);
    case Grid::kAsymmetric:
      return (wide(codes) - per_weight(zeros)) * per_weight(scales);
    case Grid::kFp8:
      return decode_floats(codes, 8) * per_weight(scales);
    case Grid::kMx:
      return decode_floats(codes, encoding.bits) * per_weight((wide(scales) - 127).exp2());
    case Grid::kNvfp4:
      return decode_floats(codes, 4) * per_weight(wide(scales) / outer_scales);
    case Grid::kQ41:
      return wide(codes) * per_weight(scales) + per_weight(zeros);
    case Grid::kQ4K:
      return wide(codes) * with_outer(scales, outer_scales) - with_outer(zeros, outer_zeros);
    case Grid::kQ6K:
      return (wide(codes) - 32) * with_outer(scales, outer_scales);
  }
  TORCH_CHECK(false, "unknown grid");
}

}  // namespace switchyard::formats
