// What the matrix operators share: their checks, and how their work reaches the CPU's threads.
#pragma once

#include <ATen/ATen.h>

#include "kernels/cpu/simd.h"

namespace switchyard::kernels {

using at::Tensor;

void check_grouped_mm(const Tensor& x, const Tensor& w, const Tensor& offsets);
// 0, then the end of each group.
std::vector<int64_t> group_bounds(const Tensor& offsets, int64_t rows);
// The elements of an int64 index, each of which must be below `limit`.
std::vector<int64_t> checked_rows(const Tensor& index, int64_t limit);

// The last two dimensions of `tensor`, in matrix `index` if it has three.
simd::Matrix matrix_of(const Tensor& tensor, int64_t index = 0);
simd::ResultMatrix result_matrix(const Tensor& tensor, int64_t index = 0);

// No two may write to the same place.
void multiply_all(const std::vector<simd::Product>& products);
// Each group's rows of x times its matrix. The rows of `y_RN` past the last group become zero.
void multiply_groups(const Tensor& y_RN, const simd::Matrix& x, const Tensor& w_EKN,
                     const Tensor& offsets_E);
// Each group's transpose(a) b, among the first `rows`.
void multiply_outers(const Tensor& c_EMN, bool adds, const simd::Matrix& a, const simd::Matrix& b,
                     int64_t rows, const Tensor& offsets_E);

// An operator NAME may have an overload NAME.into(out, adds, ...), which writes its result to `out`
// or adds it there. That is how a weight's gradient reaches its buffer without a copy. `out` may be
// float32 where the operands have 16 bits.

// Whether the SIMD loops can write a result of these sizes to `out`.
bool suits_simd_result(const Tensor& out, at::IntArrayRef sizes);
void put_into(const Tensor& out, bool adds, const Tensor& result);

}  // namespace switchyard::kernels
