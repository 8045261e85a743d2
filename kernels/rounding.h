// The quantiser's work on integer grids, in one pass over the weights on a CPU. Its own arithmetic,
// in quantize/tuning/grids.h, is the reference and serves other grids and devices.
//
// C runs of J groups of G weights. All floats are dense float32.
#pragma once

#include <ATen/ATen.h>

#include "kernels/cpu/simd_rounding.h"

namespace switchyard::kernels {

using at::Tensor;
using simd::IntegerGrid;

// The two ends, [C, J, 1], of the smallest range around each group that holds 0. On any device.
std::pair<Tensor, Tensor> find_ranges(const Tensor& weight_CJG);

// clamp(round((weight - floor) / step + offset) + zero, 0, 2^bits - 1), as uint8.
Tensor find_codes(const Tensor& weight_CJG, const Tensor& offset_CJG, const Tensor& step_CJ1,
                  const Tensor& floor_CJ1, const Tensor& zero_CJ1, int64_t bits);

// The search copies a few runs at a time, so it refuses very long ones.
inline constexpr int64_t kLongestSearchedRun = 1 << 15;
bool can_search_ranges(const Tensor& weight_CJG);
// Multiplies both ends of each range by the first of 1 and `factors` that gives the least weighted
// squared error. Unless the grid is symmetric, it then does the same for each end alone.
void search_ranges(const IntegerGrid& grid, const Tensor& weight_CJG, const Tensor& importance_CJG,
                   std::span<const float> factors, const Tensor& low_CJ1, const Tensor& high_CJ1);

namespace reference {

std::pair<Tensor, Tensor> find_ranges(const Tensor& weight_CJG);

}  // namespace reference
}  // namespace switchyard::kernels
