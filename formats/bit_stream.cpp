#include "formats/bit_stream.h"

namespace switchyard::formats {

using at::Tensor;

Tensor pack_bits(const Tensor& codes, int64_t bits) {
  const Tensor bytes = codes.to(at::kCPU, at::kByte).contiguous();
  const int64_t count = bytes.size(1);
  Tensor words = at::empty({bytes.size(0), words_for(count, bits)}, at::kInt);
  const auto* from = bytes.const_data_ptr<uint8_t>();
  auto* to = words.data_ptr<int32_t>();
  for (int64_t row = 0; row < bytes.size(0); ++row) {
    uint64_t pending = 0;
    int64_t filled = 0;
    for (int64_t i = 0; i < count; ++i) {
      pending |= uint64_t{*from++} << filled;
      filled += bits;
      if (filled < 32) continue;
      *to++ = static_cast<int32_t>(pending);
      pending >>= 32;
      filled -= 32;
    }
    if (filled > 0) *to++ = static_cast<int32_t>(pending);
  }
  return words;
}

Tensor unpack_bits(const Tensor& words, int64_t bits, int64_t codes_per_row) {
  TORCH_CHECK(words.size(1) == words_for(codes_per_row, bits), "rows of ", words.size(1),
              " words do not hold ", codes_per_row, " codes of ", bits, " bits");
  const Tensor dense = words.cpu().contiguous();
  Tensor codes = at::empty({dense.size(0), codes_per_row}, at::kByte);
  const auto* from = dense.const_data_ptr<int32_t>();
  auto* to = codes.data_ptr<uint8_t>();
  for (int64_t row = 0; row < dense.size(0); ++row) {
    uint64_t pending = 0;
    int64_t filled = 0;
    for (int64_t i = 0; i < codes_per_row; ++i) {
      if (filled < bits) {
        pending |= uint64_t{static_cast<uint32_t>(*from++)} << filled;
        filled += 32;
      }
      *to++ = pending & ((1U << bits) - 1);
      pending >>= bits;
      filled -= bits;
    }
  }
  return codes;
}

}  // namespace switchyard::formats
