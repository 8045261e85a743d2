// Single-threaded SIMD loops that round groups of weights to integers.
#pragma once

#include <cstdint>
#include <span>

namespace switchyard::kernels::simd {

// How a group's range becomes a step between codes. Steps and floors are rounded to float16.
struct IntegerGrid {
  enum class Zero : uint8_t {
    kMiddle,  // The middle code stands for 0, and the step has a sign.
    kCode,    // Each group has its own code for 0.
    kFloor,   // Code 0 stands for the group's own floor.
  };

  static constexpr double kSmallestScale = 1e-5;
  static constexpr double kSmallestHalf = 0x1p-24;
  static constexpr double kLargestHalf = 65504;

  int64_t bits;
  Zero zero;
  // A run's steps and floors are whole numbers of float16 units, as in GGUF's K-quants.
  bool has_units;
};

// `runs` of `groups` groups of `size` consecutive weights. Other arrays have the same order, with
// an element for each weight or each group.
struct WeightGroups {
  static constexpr int64_t kMostInARun = 16;

  const float* weights;
  int64_t runs;
  int64_t groups;
  int64_t size;
};

// The smallest range around each group that holds 0.
void find_ranges(const WeightGroups& groups, float* low, float* high);

// code = clamp(round((weight - floor) / step + offset) + zero, 0, top)
struct CodeMap {
  const float* offset;  // For each weight.
  const float* step;
  const float* floor;
  const float* zero;
  float top;
};
void find_codes(const WeightGroups& groups, const CodeMap& map, uint8_t* codes);

struct RangeSearch {
  IntegerGrid grid;
  std::span<const float> factors;
  const float* importance;  // For each weight.
  float* low;
  float* high;
};
// A run's result depends on no other run.
void search_ranges(const WeightGroups& groups, const RangeSearch& search);

}  // namespace switchyard::kernels::simd
