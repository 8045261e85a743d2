// Single-threaded SIMD loops on a PackedMatrix. See kernels/cpu/simd.h.
#pragma once

#include <cstdint>

namespace switchyard::kernels::simd {

// The outputs that lie side by side in memory, so that each has a lane of a vector.
inline constexpr int64_t kPanel = 32;

// How many consecutive inputs may share a scale when they are rounded to integers.
inline constexpr int64_t kShortestSpan = 16;
inline constexpr int64_t kLongestSpan = 128;

// What a panel's words hold. One row of kPanel words has a float32 of each output, or two
// consecutive bfloat16s of each, or first one float16 of each and then the next.
enum class Element : uint8_t { kCode, kBfloat16, kFloat16, kFloat32 };

// Some panels of a PackedMatrix, from the first one's start.
struct Panels {
  const uint32_t* words;
  const uint16_t* half_scales;  // float16. One of these two is null.
  const float* scales;
  const uint8_t* zeros;  // Null if each is 2^(bits - 1).
  int64_t bits;          // Codes of 16 bits are signed, and have no zero points.
  int64_t group_size;
  int64_t inputs;
  int64_t outputs;
  Element element;
  bool may_round_inputs;

  // How many inputs share a scale if they are rounded to integers, or else 0.
  int64_t input_span() const;
  Panels part(int64_t first_output, int64_t count) const;  // It starts at a panel.
};

// y[rows, outputs] = x[rows, inputs] transpose(w), with x contiguous.
void multiply_panels(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride);

// The same for codes, with no input rounded. It gives the same bits as multiply() does with the
// expanded weights.
void multiply_packed(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride);

// Rounds w[outputs, inputs], of at most kPanel outputs, to one panel's codes of 16 bits and their
// scales. `group_size` divides the inputs and kLongestSpan, and is at least kShortestSpan.
void round_to_panel(const float* w, int64_t outputs, int64_t inputs, int64_t group_size,
                    uint32_t* words, float* scales);

// Writes transpose(w) from codes, with the outputs that fill its last panel.
void expand_packed(const Panels& w, float* to, int64_t stride);

}  // namespace switchyard::kernels::simd
