// Single-threaded SIMD loops for kernels/recurrent/causal_conv.h.
#pragma once

#include <cstdint>

namespace switchyard::kernels::simd {

// The tokens from `first` up to `end`. Results and gradients are dense, and have the dtype of x.
struct Convolution {
  const void* x;
  int64_t x_stride;
  bool is_bfloat16;
  const float* weights;  // [taps, channels]
  const int64_t* seen;   // For each token, how many earlier ones it sees.
  int64_t taps;
  int64_t channels;
  int64_t tokens;
  int64_t first;
  int64_t end;
};

void convolve(const Convolution& c, void* y);
// It adds these tokens' share to `d_weights`.
void differentiate_convolution(const Convolution& c, const void* dy, void* dx, float* d_weights);

}  // namespace switchyard::kernels::simd
