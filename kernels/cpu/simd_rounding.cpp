#include "kernels/cpu/simd_rounding.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_rounding.cpp"
#include <hwy/aligned_allocator.h>
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

using Zero = IntegerGrid::Zero;
using PerGroup = Vector[WeightGroups::kMostInARun];

HWY_INLINE Vector all_lanes(float value) { return hn::Set(Tag(), value); }

HWY_INLINE Vector nearest_within(Vector x, Vector least, Vector most) {
  return hn::Round(hn::Min(hn::Max(x, least), most));
}

// Adding 2^13 times a number's leading power of two leaves it the 11 bits of a float16.
HWY_INLINE Vector rounded_to_half(Vector size, float smallest) {
  const Vector x =
      hn::Min(hn::Max(size, all_lanes(smallest)), all_lanes(IntegerGrid::kLargestHalf));
  const Vector power = hn::Max(hn::And(x, all_lanes(INFINITY)), all_lanes(0x1p-14F));
  const Vector shift = hn::Mul(power, all_lanes(0x1p13F));
  return hn::Sub(hn::Add(x, shift), shift);
}

// Makes each size a multiple of their common unit, from `least` to `most` times.
HWY_INLINE void round_to_units(PerGroup& sizes, int64_t groups, float least, float most) {
  Vector largest = sizes[0];
  for (int64_t j = 1; j < groups; ++j) largest = hn::Max(largest, sizes[j]);
  const Vector unit =
      rounded_to_half(hn::Div(largest, all_lanes(most)), IntegerGrid::kSmallestHalf);
  for (int64_t j = 0; j < groups; ++j) {
    sizes[j] =
        hn::Mul(nearest_within(hn::Div(sizes[j], unit), all_lanes(least), all_lanes(most)), unit);
  }
}

// One run in each lane. So no sum crosses lanes, and the weights stay in the nearest cache for all
// of a search's trials.
class RunsInLanes {
 public:
  RunsInLanes(const WeightGroups& groups, const RangeSearch& search)
      : groups_(groups),
        search_(search),
        length_(groups.groups * groups.size),
        weights_(hwy::AllocateAligned<float>(length_ * kLanes)),
        importance_(hwy::AllocateAligned<float>(length_ * kLanes)) {}

  void search_from(int64_t first_run) {
    const int64_t runs = std::min(kLanes, groups_.runs - first_run);
    const int64_t count = groups_.groups;
    interleave(groups_.weights + first_run * length_, runs, length_, weights_.get());
    interleave(search_.importance + first_run * length_, runs, length_, importance_.get());
    interleave(search_.low + first_run * count, runs, count, low_);
    interleave(search_.high + first_run * count, runs, count, high_);

    PerGroup least;
    find_errors(1, 1, least);
    sweep(true, true, least);
    if (search_.grid.zero != Zero::kMiddle) {
      sweep(true, false, least);
      sweep(false, true, least);
    }
    for (int64_t lane = 0; lane < runs; ++lane) {
      for (int64_t j = 0; j < count; ++j) {
        search_.low[(first_run + lane) * count + j] = low_[j * kLanes + lane];
        search_.high[(first_run + lane) * count + j] = high_[j * kLanes + lane];
      }
    }
  }

 private:
  // Spare lanes repeat the last run.
  static void interleave(const float* from, int64_t runs, int64_t length, float* to) {
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const float* run = from + std::min(lane, runs - 1) * length;
      for (int64_t i = 0; i < length; ++i) to[i * kLanes + lane] = run[i];
    }
  }

  void sweep(bool on_low, bool on_high, PerGroup& least) {
    PerGroup best;
    PerGroup errors;
    for (Vector& factor : best) factor = all_lanes(1);
    for (const float factor : search_.factors) {
      find_errors(on_low ? factor : 1, on_high ? factor : 1, errors);
      for (int64_t j = 0; j < groups_.groups; ++j) {
        const auto is_better = hn::Lt(errors[j], least[j]);
        best[j] = hn::IfThenElse(is_better, all_lanes(factor), best[j]);
        least[j] = hn::IfThenElse(is_better, errors[j], least[j]);
      }
    }
    for (int64_t j = 0; j < groups_.groups; ++j) {
      if (on_low) hn::Store(hn::Mul(end(low_, j), best[j]), Tag(), low_ + j * kLanes);
      if (on_high) hn::Store(hn::Mul(end(high_, j), best[j]), Tag(), high_ + j * kLanes);
    }
  }

  static Vector end(const float* ends, int64_t group) {
    return hn::Load(Tag(), ends + group * kLanes);
  }

  void find_errors(float low_factor, float high_factor, PerGroup& errors) const {
    const auto& [bits, zero, has_units] = search_.grid;
    const int64_t count = groups_.groups;
    const Vector top = all_lanes(static_cast<float>((1 << bits) - 1));
    const Vector middle = all_lanes(static_cast<float>(1 << (bits - 1)));
    PerGroup depths;
    PerGroup heights;
    PerGroup steps;
    for (int64_t j = 0; j < count; ++j) {
      depths[j] = hn::Mul(end(low_, j), all_lanes(-low_factor));
      heights[j] = hn::Mul(end(high_, j), all_lanes(high_factor));
      steps[j] = zero == Zero::kMiddle ? hn::Div(hn::Max(depths[j], heights[j]), middle)
                                       : hn::Div(hn::Add(depths[j], heights[j]), top);
      if (has_units) continue;
      steps[j] = rounded_to_half(steps[j], IntegerGrid::kSmallestScale);
      if (zero == Zero::kFloor) depths[j] = rounded_to_half(depths[j], 0);
    }
    if (has_units) round_to_units(steps, count, 1, zero == Zero::kMiddle ? 127 : 63);
    if (has_units && zero == Zero::kFloor) round_to_units(depths, count, 0, 63);

    for (int64_t j = 0; j < count; ++j) {
      Vector gain = hn::Div(all_lanes(1), steps[j]);
      Vector code_of_zero = hn::Mul(depths[j], gain);
      if (zero == Zero::kCode) code_of_zero = nearest_within(code_of_zero, all_lanes(0), top);
      if (zero == Zero::kMiddle) {
        code_of_zero = middle;
        gain = hn::IfThenElse(hn::Lt(heights[j], depths[j]), gain, hn::Neg(gain));
      }
      errors[j] = hn::Mul(squared_misses(j, gain, code_of_zero, top), hn::Mul(steps[j], steps[j]));
    }
  }

  // In steps, and weighted by importance.
  HWY_INLINE Vector squared_misses(int64_t group, Vector gain, Vector code_of_zero,
                                   Vector top) const {
    const float* weights = weights_.get() + group * groups_.size * kLanes;
    const float* importance = importance_.get() + group * groups_.size * kLanes;
    Vector sum = all_lanes(0);
    Vector other_sum = sum;  // They take turns, so that neither waits for its last addition.
#pragma GCC unroll 4
    for (int64_t i = 0; i < groups_.size * kLanes; i += kLanes) {
      const Vector exact = hn::MulAdd(hn::Load(Tag(), weights + i), gain, code_of_zero);
      const Vector miss = hn::Sub(exact, nearest_within(exact, all_lanes(0), top));
      const Vector next = hn::MulAdd(hn::Mul(miss, hn::Load(Tag(), importance + i)), miss, sum);
      sum = other_sum;
      other_sum = next;
    }
    return hn::Add(sum, other_sum);
  }

  WeightGroups groups_;
  RangeSearch search_;
  int64_t length_;  // Of a run.
  hwy::AlignedFreeUniquePtr<float[]> weights_;
  hwy::AlignedFreeUniquePtr<float[]> importance_;
  HWY_ALIGN float low_[WeightGroups::kMostInARun * kLanes] = {};
  HWY_ALIGN float high_[WeightGroups::kMostInARun * kLanes] = {};
};

}  // namespace

void find_ranges(const WeightGroups& groups, float* low, float* high) {
  const int64_t size = groups.size;
  for (int64_t j = 0; j < groups.runs * groups.groups; ++j) {
    const float* weights = groups.weights + j * size;
    Vector least = all_lanes(0);
    Vector most = least;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vector x =
          i + kLanes <= size ? hn::LoadU(Tag(), weights + i) : load_first(weights + i, size - i);
      least = hn::Min(least, x);
      most = hn::Max(most, x);
    }
    low[j] = hn::GetLane(hn::MinOfLanes(Tag(), least));
    high[j] = hn::GetLane(hn::MaxOfLanes(Tag(), most));
  }
}

void find_codes(const WeightGroups& groups, const CodeMap& map, uint8_t* codes) {
  const hn::Rebind<uint8_t, Tag> bytes;
  // These are local copies, so that a store to `codes` does not force them to be loaded again.
  const float* weights = groups.weights;
  const auto [offsets, steps, floors, zeros, top] = map;
  const int64_t size = groups.size;
  for (int64_t j = 0, count = groups.runs * groups.groups; j < count; ++j) {
    const float step = steps[j];
    const float floor = floors[j];
    const float zero = zeros[j];
    int64_t i = j * size;
    for (; i + kLanes <= (j + 1) * size; i += kLanes) {
      const Vector x =
          hn::Div(hn::Sub(hn::LoadU(Tag(), weights + i), all_lanes(floor)), all_lanes(step));
      const Vector level = nearest_within(hn::Add(x, hn::LoadU(Tag(), offsets + i)),
                                          all_lanes(-zero), all_lanes(top - zero));
      const auto code = hn::NearestInt(hn::Add(level, all_lanes(zero)));
      hn::StoreU(hn::DemoteTo(bytes, code), bytes, codes + i);
    }
    for (; i < (j + 1) * size; ++i) {
      const float level = std::nearbyint((weights[i] - floor) / step + offsets[i]);
      codes[i] = static_cast<uint8_t>(std::fmin(std::fmax(level + zero, 0.F), top));
    }
  }
}

void search_ranges(const WeightGroups& groups, const RangeSearch& search) {
  RunsInLanes lanes(groups, search);
  for (int64_t run = 0; run < groups.runs; run += kLanes) lanes.search_from(run);
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(find_ranges);
HWY_EXPORT(find_codes);
HWY_EXPORT(search_ranges);

void find_ranges(const WeightGroups& groups, float* low, float* high) {
  HWY_DYNAMIC_DISPATCH(find_ranges)(groups, low, high);
}

void find_codes(const WeightGroups& groups, const CodeMap& map, uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(find_codes)(groups, map, codes);
}

void search_ranges(const WeightGroups& groups, const RangeSearch& search) {
  HWY_DYNAMIC_DISPATCH(search_ranges)(groups, search);
}

}  // namespace switchyard::kernels::simd
#endif
