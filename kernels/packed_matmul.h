// Products with a matrix of N outputs by K inputs that is kept as small integers, or as floats of
// its file's width. For inference: they have no derivative, and a region that calls them runs
// eagerly.
#pragma once

#include <ATen/ATen.h>

#include <span>

#include "kernels/cpu/simd_packed.h"

namespace switchyard::kernels {

using at::Tensor;

// A code q stands for s (q - z), with the scale and the zero of its group of consecutive inputs.
// There are C groups, and the last may be short. An output's codes are one little-endian stream of
// bits, in W words.
struct PackedMatrix {
  struct Rows {
    Tensor words_NW;  // int32
    Tensor scales_NC;
    Tensor zeros_NC;  // uint8. If undefined, each is 2^(bits - 1).
    int64_t bits;     // 2, 3, 4 or 8.
    int64_t group_size;
    int64_t inputs;
  };

  explicit PackedMatrix(const Rows& rows, at::Device device = at::kCPU);
  // Floats, on a CPU, in the narrowest type that holds them exactly. With `may_round`, those that
  // fit 16 bits become signed codes of that width, if their rows divide into groups. Each then
  // moves by at most 1 / 32,700 of its group's norm, and most bfloat16s do not move at all.
  PackedMatrix(const Tensor& floats_NK, bool may_round);

  int64_t bytes() const;

  int64_t bits;
  int64_t group_size;
  int64_t inputs;
  int64_t outputs;
  // The outputs are padded to P panels of L = simd::kPanel.
  Tensor words_PWL;   // float16 and float32 weights have their own type here, and W = K.
  Tensor scales_PCL;  // float16 if that holds them exactly, or else float32.
  Tensor zeros_PCL;
  simd::Element element = simd::Element::kCode;
  // Lets a CPU multiply codes with its integer dot products. It rounds float32 inputs to 16 bits
  // for them, with a scale for each group, or for each 128 inputs of a longer one.
  bool may_round_inputs = false;
};

// y = x transpose(w). All dimensions but the last count rows.
struct PackedProduct {
  Tensor x_MK;
  const PackedMatrix* w;
  Tensor y_MN;            // Contiguous, and of x's type.
  int64_t first_row = 0;  // The other rows of y are left alone.
  std::optional<int64_t> end_row;
};

// The threads share all the products. In float32 on a CPU, codes that round no inputs give the bits
// that linear() gives with the expanded matrices.
void multiply_packed(std::span<const PackedProduct> products);

Tensor expand_packed(const PackedMatrix& w);  // float32, [N, K], with any strides.

// Plain ATen: what the tests compare with, and what runs for other types and devices. It expands
// one matrix at a time.
namespace reference {
void multiply_packed(std::span<const PackedProduct> products);
Tensor expand_packed(const PackedMatrix& w);
}  // namespace reference

}  // namespace switchyard::kernels
