#include "kernels/cpu/simd_rows.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_rows.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

template <int64_t Count>
HWY_INLINE void dot_some_rows(const StridedRows& rows, int64_t first, const float* x, float scale,
                              float* y) {
  Vector sums[Count];
  for (int64_t r = 0; r < Count; ++r) sums[r] = hn::Zero(Tag());
  const float* row = rows.data + first * rows.stride;
  for_each_vector(rows.width, [&](auto load, auto /*store*/) HWY_ATTR {
    const Vector factor = load(x);
    for (int64_t r = 0; r < Count; ++r)
      sums[r] = hn::MulAdd(factor, load(row + r * rows.stride), sums[r]);
  });
  for (int64_t r = 0; r < Count; ++r) y[first + r] = scale * sum_of_lanes(sums[r]);
}

// Count vectors from column `first` on, each of which `load` reads and `store` writes.
template <int64_t Count, typename Load, typename Store>
HWY_INLINE void mix_some_columns(const StridedRows& rows, int64_t first, const float* weights,
                                 float* y, const Load& load, const Store& store) {
  Vector sums[Count];
  for (int64_t v = 0; v < Count; ++v) sums[v] = hn::Zero(Tag());
  const float* row = rows.data + first;
  for (int64_t r = 0; r < rows.count; ++r, row += rows.stride) {
    const Vector weight = hn::Set(Tag(), weights[r]);
    for (int64_t v = 0; v < Count; ++v)
      sums[v] = hn::MulAdd(weight, load(row + v * kLanes), sums[v]);
  }
  for (int64_t v = 0; v < Count; ++v) store(sums[v], y + first + v * kLanes);
}

}  // namespace

void rms_norm(const float* x, const float* gain, float eps, float* y, int64_t width) {
  Vector squares = hn::Zero(Tag());
  for_each_vector(width, [&](auto load, auto /*store*/) HWY_ATTR {
    const Vector value = load(x);
    squares = hn::MulAdd(value, value, squares);
  });
  const float mean_square = sum_of_lanes(squares) / static_cast<float>(width);
  const Vector factor = hn::Set(Tag(), 1 / std::sqrt(mean_square + eps));
  for_each_vector(width, [&](auto load, auto store) HWY_ATTR {
    const Vector normed = hn::Mul(load(x), factor);
    store(hn::Mul(load(gain), normed), y);
  });
}

void rotate(const float* x, const float* cos, const float* sin, float* y, int64_t heads,
            int64_t half) {
  for (int64_t head = 0; head < heads; ++head, x += 2 * half, y += 2 * half) {
    for_each_vector(half, [&](auto load, auto store) HWY_ATTR {
      const Vector a = load(x);
      const Vector b = load(x + half);
      const Vector c = load(cos);
      store(hn::MulAdd(a, c, hn::Mul(b, load(sin))), y);
      store(hn::MulAdd(b, c, hn::Mul(a, load(sin + half))), y + half);
    });
  }
}

// With e = exp(-|g|), which cannot overflow, sigmoid(g) is 1 / (1 + e), or e / (1 + e) below 0.
void swiglu(const float* gate, const float* up, float* y, int64_t count) {
  for_each_vector(count, [&](auto load, auto store) HWY_ATTR {
    const Vector g = load(gate);
    store(hn::Mul(hn::Mul(g, sigmoid(g)), load(up)), y);
  });
}

void add_scaled(const float* a, const float* b, float scale, float* y, int64_t count) {
  for_each_vector(count, [&](auto load, auto store) HWY_ATTR {
    const Vector sum = hn::MulAdd(load(b), hn::Set(Tag(), scale), load(a));
    store(sum, y);
  });
}

int64_t find_largest(const float* values, int64_t count) {
  const Tag tag;
  const int64_t whole = count / kLanes * kLanes;
  Vector peaks = hn::Set(tag, -INFINITY);
  auto is_nan = hn::IsNaN(peaks);
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Vector value = hn::LoadU(tag, values + i);
    peaks = hn::Max(peaks, value);
    is_nan = hn::Or(is_nan, hn::IsNaN(value));
  }
  float peak = hn::GetLane(hn::MaxOfLanes(tag, peaks));
  for (int64_t i = whole; i < count; ++i) {
    if (std::isnan(values[i])) return -1;
    peak = std::max(peak, values[i]);
  }
  if (!hn::AllFalse(tag, is_nan) || !std::isfinite(peak)) return -1;
  int64_t i = 0;
  while (i < whole && hn::AllFalse(tag, hn::Eq(hn::LoadU(tag, values + i), hn::Set(tag, peak))))
    i += kLanes;
  return std::find(values + i, values + count, peak) - values;
}

void dot_rows(const StridedRows& rows, const float* x, float scale, float* y) {
  int64_t r = 0;
  for (; r + 4 <= rows.count; r += 4) dot_some_rows<4>(rows, r, x, scale, y);
  for (; r < rows.count; ++r) dot_some_rows<1>(rows, r, x, scale, y);
}

void mix_rows(const StridedRows& rows, const float* weights, float* y) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= rows.width; i += 4 * kLanes) {
    mix_some_columns<4>(
        rows, i, weights, y, [](const float* from) HWY_ATTR { return load_floats(from); },
        [](Vector v, float* to) HWY_ATTR { store_floats(v, to); });
  }
  for_each_vector(rows.width - i, [&](auto load, auto store) HWY_ATTR {
    mix_some_columns<1>(rows, i, weights, y, load, store);
  });
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(rms_norm);
HWY_EXPORT(rotate);
HWY_EXPORT(swiglu);
HWY_EXPORT(add_scaled);
HWY_EXPORT(find_largest);
HWY_EXPORT(dot_rows);
HWY_EXPORT(mix_rows);

void rms_norm(const float* x, const float* gain, float eps, float* y, int64_t width) {
  HWY_DYNAMIC_DISPATCH(rms_norm)(x, gain, eps, y, width);
}
void rotate(const float* x, const float* cos, const float* sin, float* y, int64_t heads,
            int64_t half) {
  HWY_DYNAMIC_DISPATCH(rotate)(x, cos, sin, y, heads, half);
}
void swiglu(const float* gate, const float* up, float* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(swiglu)(gate, up, y, count);
}
void add_scaled(const float* a, const float* b, float scale, float* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(a, b, scale, y, count);
}
int64_t find_largest(const float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(find_largest)(values, count);
}
void dot_rows(const StridedRows& rows, const float* x, float scale, float* y) {
  HWY_DYNAMIC_DISPATCH(dot_rows)(rows, x, scale, y);
}
void mix_rows(const StridedRows& rows, const float* weights, float* y) {
  HWY_DYNAMIC_DISPATCH(mix_rows)(rows, weights, y);
}

}  // namespace switchyard::kernels::simd
#endif
