// Single-threaded SIMD loops on raw memory. The instruction set is chosen at run time.
#pragma once

#include <cstdint>

namespace switchyard::kernels::simd {

struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// c[m, n] = a[m, k] b[k, n]. An element's value depends on its own row and column alone, not on
// m, n or its place in a tile, so any split over threads or ranks gives the same bits.
struct Product {
  Matrix a;
  Matrix b;
  float* c;
  int64_t c_stride;
  int64_t m;
  int64_t n;
  int64_t k;
};
void multiply(const Product& product);

struct AdamWStep {
  float decay;  // 1 - lr * weight_decay
  float beta1;
  float one_minus_beta1;  // Rounded from double: 1 - beta in float loses digits.
  float beta2;
  float one_minus_beta2;
  float step_size;        // lr / (1 - beta1^t)
  float variance_unbias;  // 1 / sqrt(1 - beta2^t)
  float eps;
};
void adamw(const AdamWStep& step, float gradient_scale, float* weight, const float* gradient,
           float* mean, float* variance, int64_t count);

double sum_of_squares(const float* values, int64_t count);
void add_into(float* sum, const float* values, int64_t count);

// log(sum(exp(x))), or NaN if a value is not finite.
float log_sum(const float* values, int64_t count);
// Each x becomes exp(x - shift).
void exp_less(float* values, int64_t count, float shift);

// Runs independent multiply-adds flat out, and returns how many floating-point operations it did.
double burn_flops(int64_t iterations);

const char* instruction_set();

}  // namespace switchyard::kernels::simd
