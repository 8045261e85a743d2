// Single-threaded SIMD loops on raw memory. The instruction set is chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace switchyard::kernels::simd {

struct BFloat16 {
  uint16_t bits;
};

// Of float32 or bfloat16 elements. With a list of `rows`, row i is the one that lies at rows[i].
// Likewise for `columns`.
template <typename Byte>
struct MatrixOf {
  MatrixOf() = default;
  template <typename Element>
  MatrixOf(Element* first, int64_t between_rows, int64_t between_columns)
      : data(reinterpret_cast<Byte*>(first)),
        element_size(sizeof(Element)),
        row_stride(between_rows * element_size),
        column_stride(between_columns * element_size) {}

  template <typename Element = Byte>
  Element* at(int64_t row, int64_t column) const {
    return reinterpret_cast<Element*>(data + (rows ? rows[row] : row) * row_stride +
                                      (columns ? columns[column] : column) * column_stride);
  }
  MatrixOf from(int64_t row, int64_t column) const {
    MatrixOf rest = *this;
    rest.data += (rows ? 0 : row * row_stride) + (columns ? 0 : column * column_stride);
    if (rows) rest.rows += row;
    if (columns) rest.columns += column;
    return rest;
  }
  MatrixOf t() const {
    MatrixOf turned = *this;
    std::swap(turned.row_stride, turned.column_stride);
    std::swap(turned.rows, turned.columns);
    return turned;
  }
  bool has_dense_rows() const { return column_stride == element_size && columns == nullptr; }
  bool is_bfloat16() const { return element_size == sizeof(BFloat16); }

  Byte* data = nullptr;
  int64_t element_size = sizeof(float);
  int64_t row_stride = 0;  // These two are in bytes.
  int64_t column_stride = 0;
  const int64_t* rows = nullptr;
  const int64_t* columns = nullptr;
};
using Matrix = MatrixOf<const std::byte>;
using ResultMatrix = MatrixOf<std::byte>;

// c[m, n] = a[m, k] b[k, n], summed in float32 whatever the three dtypes are. An element's value
// depends on its own row and column alone, not on m, n or its place in a tile, so any split over
// threads or ranks gives the same bits.
struct Product {
  Matrix a;
  Matrix b;
  ResultMatrix c;  // Its rows are dense. If it is float32 and `adds`, they may repeat.
  int64_t m;
  int64_t n;
  int64_t k;
  bool adds = false;  // To what c holds.
};
// The start of `next`, if there is one, is brought into the cache meanwhile.
void multiply(const Product& product, const Product* next = nullptr);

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
// The new weight also goes to `rounded`, unless that is null.
void adamw(const AdamWStep& step, float gradient_scale, float* weight, const float* gradient,
           float* mean, float* variance, BFloat16* rounded, int64_t count);

double sum_of_squares(const float* values, int64_t count);
void add_into(float* sum, const float* values, int64_t count);
void add_into(float* sum, const BFloat16* values, int64_t count);
// The two may start at the same address.
void round_into(BFloat16* rounded, const float* values, int64_t count);

// In place. Returns log(sum(exp(x))), or NaN if a value is not finite.
float to_softmax(float* values, int64_t count);
// Each x becomes exp(x - shift).
void exp_less(float* values, int64_t count, float shift);

// Runs independent multiply-adds flat out, and returns how many floating-point operations it did.
double burn_flops(int64_t iterations, bool in_bfloat16);

// Whether the loops multiply bfloat16 operands as they are, where they otherwise widen them.
bool multiplies_bfloat16();
// Whether they do so with instructions made for it, which double the rate of float32.
bool has_bfloat16_instructions();

const char* instruction_set();

}  // namespace switchyard::kernels::simd
