#include "formats/gptq.h"

#include "base/error.h"

namespace switchyard::formats {
namespace {

// Both work along the last dimension. A row is whole words, so the tensor is one stream.

Tensor pack_bits(const Tensor& codes, int64_t bits) {
  const Tensor bytes = codes.to(at::kCPU, at::kByte).contiguous();
  Tensor words = at::empty({codes.size(0), codes.size(1) * bits / 32}, at::kInt);
  const auto* from = bytes.const_data_ptr<uint8_t>();
  auto* to = words.data_ptr<int32_t>();
  uint64_t pending = 0;
  int64_t filled = 0;
  for (int64_t i = 0, count = bytes.numel(); i < count; ++i) {
    pending |= uint64_t{from[i]} << filled;
    filled += bits;
    if (filled < 32) continue;
    *to++ = static_cast<int32_t>(pending);
    pending >>= 32;
    filled -= 32;
  }
  return words;
}

Tensor unpack_bits(const Tensor& packed, int64_t bits) {
  const Tensor words = packed.contiguous();
  Tensor codes = at::empty({words.size(0), words.size(1) * 32 / bits}, at::kByte);
  const auto* from = words.const_data_ptr<int32_t>();
  auto* to = codes.data_ptr<uint8_t>();
  uint64_t pending = 0;
  int64_t filled = 0;
  for (int64_t i = 0, count = codes.numel(); i < count; ++i) {
    if (filled < bits) {
      pending |= uint64_t{static_cast<uint32_t>(*from++)} << filled;
      filled += 32;
    }
    to[i] = pending & ((1U << bits) - 1);
    pending >>= bits;
    filled -= bits;
  }
  return codes;
}

}  // namespace

GptqLayer pack_gptq(const Tensor& codes_NK, const Tensor& scales_NC, int64_t bits) {
  TORCH_CHECK(codes_NK.size(0) % 32 == 0 && codes_NK.size(1) % 32 == 0,
              "the GPTQ layout cannot hold a weight of shape ", codes_NK.sizes());
  const Tensor stored_zeros = at::full(scales_NC.t().sizes(), (1 << (bits - 1)) - 1, at::kByte);
  return {pack_bits(codes_NK, bits).t().contiguous(), pack_bits(stored_zeros, bits),
          scales_NC.t().to(at::kCPU, at::kHalf).contiguous()};
}

std::vector<int64_t> gptq_shape(const GptqLayer& layer, int64_t bits, int64_t group_size,
                                const std::string& name) {
  const auto& [qweight, qzeros, scales] = layer;
  require(qweight.dim() == 2 && qweight.scalar_type() == at::kInt && qweight.numel() > 0 &&
              qweight.size(0) * 32 % bits == 0 && qweight.size(1) * bits % 32 == 0,
          "{}.qweight does not hold {}-bit codes", name, bits);
  const int64_t n = qweight.size(1);
  const int64_t k = qweight.size(0) * 32 / bits;
  const int64_t groups = (k - 1) / group_width(group_size, k) + 1;
  require(scales.sizes() == at::IntArrayRef{groups, n} && qzeros.scalar_type() == at::kInt &&
              qzeros.sizes() == at::IntArrayRef{groups, n * bits / 32},
          "the scales or zeros of {} do not fit {} bits and group size {}", name, bits, group_size);
  return {n, k};
}

Tensor unpack_gptq(const GptqLayer& layer, int64_t bits, int64_t group_size, const Window& window) {
  const auto& [qweight, qzeros, scales] = layer;
  const int64_t k = gptq_shape(layer, bits, group_size, "a layer")[1];
  const Tensor groups = window.columns.indices().floor_divide(group_width(group_size, k));
  const auto per_weight = [&](const Tensor& x_CN) {
    return window.rows.of(x_CN.t(), 0).to(at::kFloat).index_select(1, groups);
  };
  const Tensor codes_NK = window.columns.of(unpack_bits(window.rows.of(qweight.t(), 0), bits), 1);
  return (codes_NK - (per_weight(unpack_bits(qzeros, bits)) + 1)) * per_weight(scales);
}

}  // namespace switchyard::formats
