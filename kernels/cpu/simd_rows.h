// Single-threaded SIMD loops on the rows of one token. See kernels/cpu/simd.h.
#pragma once

#include <cstdint>

namespace switchyard::kernels::simd {

void rms_norm(const float* x, const float* gain, float eps, float* y, int64_t width);
// y = x cos + swapped(x) sin, in each of `heads` of two halves. `cos` serves both halves.
void rotate(const float* x, const float* cos, const float* sin, float* y, int64_t heads,
            int64_t half);
void swiglu(const float* gate, const float* up, float* y, int64_t count);
void add_scaled(const float* a, const float* b, float scale, float* y, int64_t count);

// The first of the largest, or -1 if that is not finite or any value is a NaN.
int64_t find_largest(const float* values, int64_t count);

struct StridedRows {
  const float* data;
  int64_t stride;
  int64_t count;
  int64_t width;
};
// y[i] = scale (x . row i)
void dot_rows(const StridedRows& rows, const float* x, float scale, float* y);
// y = the sum of weights[i] row i
void mix_rows(const StridedRows& rows, const float* weights, float* y);

}  // namespace switchyard::kernels::simd
