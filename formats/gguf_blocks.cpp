// B blocks. In the names of QuantizedWeight, the bytes of one are:
//
//   Q4_0  s (2), q (16)
//   Q4_1  s (2), z (2), q (16)
//   Q8_0  s (2), q - 128 (32)
//   Q4_K  d (2), m (2), eight each of s and z (12), q (128)
//   Q6_K  the low four bits of q (128), its high two (64), s (16), d (2)
#include "formats/gguf_blocks.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace switchyard::formats {
namespace {

constexpr int kSignBit = 0x80;

// Byte j of each run of kWidth bytes takes codes j, j + kWidth, ..., from its low bits up. Of each
// code it takes kBits bits, from bit kFrom.
template <int kBits, int kWidth, int kFrom = 0>
Tensor fold(const Tensor& codes_BN) {
  const Tensor codes = codes_BN.contiguous();
  Tensor bytes = at::empty({codes.size(0), codes.size(1) * kBits / 8}, at::kByte);
  const auto* from = codes.const_data_ptr<uint8_t>();
  auto* to = bytes.data_ptr<uint8_t>();
  for (int64_t runs = bytes.numel() / kWidth; runs > 0; --runs) {
    std::array<uint8_t, kWidth> run{};
    for (int shift = 0; shift < 8; shift += kBits, from += kWidth) {
      for (int j = 0; j < kWidth; ++j) run[j] |= ((from[j] >> kFrom) & ((1 << kBits) - 1)) << shift;
    }
    to = std::ranges::copy(run, to).out;
  }
  return bytes;
}

template <int kBits, int kWidth, int kFrom = 0>
Tensor unfold(const Tensor& bytes_BN) {
  TORCH_CHECK(bytes_BN.stride(1) == 1, "a block's bytes must follow each other");
  const int64_t count = bytes_BN.size(1);
  const int64_t stride = bytes_BN.stride(0);
  Tensor codes = at::empty({bytes_BN.size(0), count * 8 / kBits}, at::kByte);
  const auto* block = bytes_BN.const_data_ptr<uint8_t>();
  auto* to = codes.data_ptr<uint8_t>();
  for (int64_t b = 0, blocks = bytes_BN.size(0); b < blocks; ++b) {
    for (int64_t first = 0; first < count; first += kWidth) {
      std::array<uint8_t, kWidth> run{};
      std::copy_n(block + b * stride + first, kWidth, run.begin());
      for (int shift = 0; shift < 8; shift += kBits, to += kWidth) {
        for (int j = 0; j < kWidth; ++j) to[j] = ((run[j] >> shift) & ((1 << kBits) - 1)) << kFrom;
      }
    }
  }
  return codes;
}

// The first four of each kind have a byte each. The other four put their high two bits on top of
// those bytes, and share four more bytes for the rest.
Tensor fold_sixes(const Tensor& scales_B8, const Tensor& zeros_B8) {
  const Tensor first = at::cat({scales_B8.slice(1, 0, 4), zeros_B8.slice(1, 0, 4)}, 1);
  const Tensor last = at::cat({scales_B8.slice(1, 4), zeros_B8.slice(1, 4)}, 1);
  return at::cat({first | (last & 0x30).bitwise_left_shift(2), fold<4, 4>(last)}, 1);
}

std::pair<Tensor, Tensor> unfold_sixes(const Tensor& bytes_B12) {
  const Tensor shared = bytes_B12.slice(1, 0, 8);
  const Tensor first = shared & 0x3F;
  const Tensor last = unfold<4, 4>(bytes_B12.slice(1, 8)) | (shared & 0xC0).bitwise_right_shift(2);
  return {at::cat({first.slice(1, 0, 4), last.slice(1, 0, 4)}, 1),
          at::cat({first.slice(1, 4), last.slice(1, 4)}, 1)};
}

std::vector<Tensor> parts_of_blocks(const QuantizedWeight& weight, const GgufType& type) {
  const int64_t blocks = weight.codes.numel() / type.block_weights;
  const auto bytes = [&](const Tensor& x) {
    return x.cpu().contiguous().flatten().view(at::kByte).view({blocks, -1});
  };
  const Tensor q = bytes(weight.codes);
  const Tensor s = bytes(weight.scales);
  if (type == kGgufQ40) return {s, fold<4, 16>(q)};
  if (type == kGgufQ41) return {s, bytes(weight.zeros), fold<4, 16>(q)};
  if (type == kGgufQ80) return {s, q ^ kSignBit};
  const Tensor d = bytes(weight.outer_scales);
  if (type == kGgufQ4K)
    return {d, bytes(weight.outer_zeros), fold_sixes(s, bytes(weight.zeros)), fold<4, 32>(q)};
  return {fold<4, 64>(q), fold<2, 32, 4>(q), s, d};
}

// As a matrix with one block in each row.
QuantizedWeight unpack(const Tensor& blocks_BN, const GgufType& type) {
  int64_t done = 0;
  const auto next = [&](int64_t count, at::ScalarType dtype = at::kByte) {
    done += count;
    return blocks_BN.narrow(1, done - count, count).view(dtype);
  };
  QuantizedWeight weight{*scheme_of(type)};
  if (type == kGgufQ6K) {
    const Tensor low = unfold<4, 64>(next(128));
    weight.codes = low | unfold<2, 32, 4>(next(64));
    weight.scales = next(16, at::kChar);
    weight.outer_scales = next(2, at::kHalf);
  } else if (type == kGgufQ4K) {
    weight.outer_scales = next(2, at::kHalf);
    weight.outer_zeros = next(2, at::kHalf);
    std::tie(weight.scales, weight.zeros) = unfold_sixes(next(12));
    weight.codes = unfold<4, 32>(next(128));
  } else {
    weight.scales = next(2, at::kHalf);
    if (type == kGgufQ41) weight.zeros = next(2, at::kHalf);
    weight.codes = type == kGgufQ80 ? next(32) ^ kSignBit : unfold<4, 16>(next(16));
  }
  return weight;
}

}  // namespace

std::optional<Scheme> scheme_of(const GgufType& type) {
  return find_scheme(fmt::format("GGUF:{}", type.name));
}

std::optional<GgufType> gguf_type_of(const Scheme& scheme) {
  for (const GgufType& type : kGgufTypes) {
    if (scheme_of(type) == scheme) return type;
  }
  return std::nullopt;
}

Tensor pack_gguf(const QuantizedWeight& weight) {
  const std::optional<GgufType> type = gguf_type_of(weight.scheme);
  TORCH_CHECK(type && weight.codes.size(-1) % type->block_weights == 0, "GGUF has no blocks for ",
              weight.scheme.name(), " in ", weight.codes.sizes());
  const Tensor blocks_BN = at::cat(parts_of_blocks(weight, *type), 1);
  TORCH_CHECK(blocks_BN.size(1) == type->block_bytes, "the scales do not fit ", type->name);
  return blocks_BN.view({weight.codes.size(0), -1});
}

Tensor decode_gguf(const Tensor& rows, const GgufType& type) {
  if (type == kGgufF32) return rows.view(at::kFloat);
  if (type == kGgufF16) return rows.view(at::kHalf).to(at::kFloat);
  return unpack(rows.cpu().reshape({-1, type.block_bytes}), type)
      .dequantize()
      .view({rows.size(0), -1});
}

}  // namespace switchyard::formats
