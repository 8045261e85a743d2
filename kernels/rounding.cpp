#include "kernels/rounding.h"

#include <ATen/Parallel.h>

#include "kernels/cpu/simd_dtypes.h"
#include "kernels/cpu/threads.h"

namespace switchyard::kernels {
namespace {

// Some consecutive runs, and where they start in each tensor.
struct SomeRuns {
  template <typename Element = float>
  Element* in(const Tensor& x_CJN) const {
    return x_CJN.data_ptr<Element>() + first * x_CJN.size(1) * x_CJN.size(2);
  }

  int64_t first;
  simd::WeightGroups groups;
};

// `per_weight` and `per_group` are the other floats that `work` will use.
void share_out_runs(const Tensor& weight_CJG, at::TensorList per_weight, at::TensorList per_group,
                    const std::function<void(const SomeRuns&)>& work) {
  const int64_t runs = weight_CJG.size(0);
  const int64_t groups = weight_CJG.size(1);
  const int64_t size = weight_CJG.size(2);
  const auto check = [&](const Tensor& x, int64_t last) {
    TORCH_CHECK(is_cpu_float32(x) && x.is_contiguous() && x.sizes().equals({runs, groups, last}),
                "rounding ", weight_CJG.sizes(), " needs dense float32 on the CPU, not ",
                x.toString(), x.sizes());
  };
  check(weight_CJG, size);
  for (const Tensor& x : per_weight) check(x, size);
  for (const Tensor& x : per_group) check(x, 1);

  constexpr int64_t kWeightsPerItem = 1 << 15;
  constexpr int64_t kMostLanes = 16;
  const int64_t each = at::divup(kWeightsPerItem, groups * size * kMostLanes) * kMostLanes;
  share_out(at::divup(runs, each), [&](int64_t item, int64_t /*next*/) {
    SomeRuns some{item * each};
    some.groups = {some.in(weight_CJG), std::min(each, runs - some.first), groups, size};
    work(some);
  });
}

}  // namespace

std::pair<Tensor, Tensor> reference::find_ranges(const Tensor& weight_CJG) {
  return {weight_CJG.amin(2, true).clamp_max(0), weight_CJG.amax(2, true).clamp_min(0)};
}

std::pair<Tensor, Tensor> find_ranges(const Tensor& weight_CJG) {
  if (!is_cpu_float32(weight_CJG)) return reference::find_ranges(weight_CJG);
  const Tensor low_CJ1 = weight_CJG.new_empty({weight_CJG.size(0), weight_CJG.size(1), 1});
  const Tensor high_CJ1 = at::empty_like(low_CJ1);
  share_out_runs(weight_CJG, {}, {}, [&](const SomeRuns& some) {
    simd::find_ranges(some.groups, some.in(low_CJ1), some.in(high_CJ1));
  });
  return {low_CJ1, high_CJ1};
}

Tensor find_codes(const Tensor& weight_CJG, const Tensor& offset_CJG, const Tensor& step_CJ1,
                  const Tensor& floor_CJ1, const Tensor& zero_CJ1, int64_t bits) {
  Tensor codes_CJG = at::empty(weight_CJG.sizes(), at::kByte);
  const auto top = static_cast<float>((1 << bits) - 1);
  share_out_runs(
      weight_CJG, offset_CJG, {step_CJ1, floor_CJ1, zero_CJ1}, [&](const SomeRuns& some) {
        simd::find_codes(
            some.groups,
            {some.in(offset_CJG), some.in(step_CJ1), some.in(floor_CJ1), some.in(zero_CJ1), top},
            some.in<uint8_t>(codes_CJG));
      });
  return codes_CJG;
}

bool can_search_ranges(const Tensor& weight_CJG) {
  return is_cpu_float32(weight_CJG) && weight_CJG.size(1) <= simd::WeightGroups::kMostInARun &&
         weight_CJG.size(1) * weight_CJG.size(2) <= kLongestSearchedRun;
}

void search_ranges(const IntegerGrid& grid, const Tensor& weight_CJG, const Tensor& importance_CJG,
                   std::span<const float> factors, const Tensor& low_CJ1, const Tensor& high_CJ1) {
  TORCH_CHECK(can_search_ranges(weight_CJG), "cannot search the ranges of ", weight_CJG.sizes());
  share_out_runs(weight_CJG, importance_CJG, {low_CJ1, high_CJ1}, [&](const SomeRuns& some) {
    simd::search_ranges(
        some.groups, {grid, factors, some.in(importance_CJG), some.in(low_CJ1), some.in(high_CJ1)});
  });
}

}  // namespace switchyard::kernels
