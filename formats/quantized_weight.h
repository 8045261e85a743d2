// A rounded matrix of N outputs and K inputs, unpacked: what quantising gives and a file holds.
#pragma once

#include <ATen/ATen.h>

#include "formats/scheme.h"

namespace switchyard::formats {

using at::Tensor;

// There are R = ceil(N / height) by C = ceil(K / width) groups, and S = K / 256 super-blocks in a
// row. A code q, with its group's s and z and the outer d and m, stands for:
//
//   grid         weight                 s, [R, C]        z, [R, C]    d, m
//   kSymmetric   s (q - 2^(bits - 1))   float16, signed
//   kAsymmetric  s (q - z)              float16          uint8
//   kFp8         s e4m3(q)              float32
//   kMx          2^(s - 127) e(q)       uint8
//   kNvfp4       (s / d) e2m1(q)        float8_e4m3fn                 float32, [1, 1]
//   kQ41         s q + z                float16          float16
//   kQ4K         d s q - m z            uint8, 6 bits    uint8, too   float16, [N, S]
//   kQ6K         d s (q - 32)           int8                          float16, [N, S]
//
// The code of a small float is its bits. Tensors that a grid does not use are undefined. All may
// have one more dimension in front, for a stack of experts.
struct QuantizedWeight {
  Scheme scheme;
  Tensor codes;  // uint8, [N, K]
  Tensor scales;
  Tensor zeros;
  Tensor outer_scales;
  Tensor outer_zeros;
  // If the scheme has one: the largest magnitude among the layer's inputs, as a float32 [1, 1].
  Tensor input_range;

  static constexpr std::pair<const char*, Tensor QuantizedWeight::*> kParts[] = {
      {"codes", &QuantizedWeight::codes},
      {"scales", &QuantizedWeight::scales},
      {"zeros", &QuantizedWeight::zeros},
      {"outer_scales", &QuantizedWeight::outer_scales},
      {"outer_zeros", &QuantizedWeight::outer_zeros},
      {"input_range", &QuantizedWeight::input_range}};

  Tensor dequantize() const;  // float32.
};

inline constexpr double kLargestE2m1 = 6;
inline constexpr double kLargestE4m3 = 448;

// Between values on the grid of E2M1 (4 bits) or E4M3 (8), and their codes.
Tensor encode_floats(const Tensor& values, int64_t bits);
Tensor decode_floats(const Tensor& codes, int64_t bits);

// The nearest value on that grid, with ties to even. These can be traced.
Tensor round_to_floats(const Tensor& x, int64_t bits);
Tensor float_spacing(const Tensor& x, int64_t bits);  // Of the grid near x; for E4M3, roughly.

}  // namespace switchyard::formats
