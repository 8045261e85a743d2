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

// Calls step(i, lanes) for each vector's worth. All but the last get a constant.
template <typename Step>
HWY_INLINE void by_vectors(int64_t count, const Step& step) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) step(i, kLanes);
  if (i < count) step(i, count - i);
}

HWY_INLINE Vector load_lanes(const float* from, int64_t lanes) {
  return lanes == kLanes ? hn::LoadU(Tag(), from) : load_first(from, lanes);
}

HWY_INLINE void store_lanes(Vector v, float* to, int64_t lanes) {
  lanes == kLanes ? hn::StoreU(v, Tag(), to) : store_first(v, to, lanes);
}

template <int64_t Count>
HWY_INLINE void dot_some_rows(const StridedRows& rows, int64_t first, const float* x, float scale,
                              float* y) {
  Vector sums[Count];
  for (int64_t r = 0; r < Count; ++r) sums[r] = hn::Zero(Tag());
  const float* row = rows.data + first * rows.stride;
  by_vectors(rows.width, [&](int64_t i, int64_t lanes) HWY_ATTR {
    const Vector factor = load_lanes(x + i, lanes);
    for (int64_t r = 0; r < Count; ++r)
      sums[r] = hn::MulAdd(factor, load_lanes(row + r * rows.stride + i, lanes), sums[r]);
  });
  for (int64_t r = 0; r < Count; ++r) y[first + r] = scale * sum_of_lanes(sums[r]);
}

// Count vectors from column `first` on, each with so many lanes.
template <int64_t Count>
HWY_INLINE void mix_some_columns(const StridedRows& rows, int64_t first, int64_t lanes,
                                 const float* weights, float* y) {
  Vector sums[Count];
  for (int64_t v = 0; v < Count; ++v) sums[v] = hn::Zero(Tag());
  const float* row = rows.data + first;
  for (int64_t r = 0; r < rows.count; ++r, row += rows.stride) {
    const Vector weight = hn::Set(Tag(), weights[r]);
    for (int64_t v = 0; v < Count; ++v)
      sums[v] = hn::MulAdd(weight, load_lanes(row + v * kLanes, lanes), sums[v]);
  }
  for (int64_t v = 0; v < Count; ++v) store_lanes(sums[v], y + first + v * kLanes, lanes);
}

}  // namespace

void rms_norm(const float* x, const float* gain, float eps, float* y, int64_t width) {
  Vector squares = hn::Zero(Tag());
  by_vectors(width, [&](int64_t i, int64_t lanes) HWY_ATTR {
    const Vector value = load_lanes(x + i, lanes);
    squares = hn::MulAdd(value, value, squares);
  });
  const float mean_square = sum_of_lanes(squares) / static_cast<float>(width);
  const Vector factor = hn::Set(Tag(), 1 / std::sqrt(mean_square + eps));
  by_vectors(width, [&](int64_t i, int64_t lanes) HWY_ATTR {
    const Vector normed = hn::Mul(load_lanes(x + i, lanes), factor);
    store_lanes(hn::Mul(load_lanes(gain + i, lanes), normed), y + i, lanes);
  });
}

void rotate(const float* x, const float* cos, const float* sin, float* y, int64_t heads,
            int64_t half) {
  for (int64_t head = 0; head < heads; ++head, x += 2 * half, y += 2 * half) {
    by_vectors(half, [&](int64_t i, int64_t lanes) HWY_ATTR {
      const Vector a = load_lanes(x + i, lanes);
      const Vector b = load_lanes(x + half + i, lanes);
      const Vector c = load_lanes(cos + i, lanes);
      store_lanes(hn::MulAdd(a, c, hn::Mul(b, load_lanes(sin + i, lanes))), y + i, lanes);
      store_lanes(hn::MulAdd(b, c, hn::Mul(a, load_lanes(sin + half + i, lanes))), y + half + i,
                  lanes);
    });
  }
}

// With e = exp(-|g|), which cannot overflow, sigmoid(g) is 1 / (1 + e), or e / (1 + e) below 0.
void swiglu(const float* gate, const float* up, float* y, int64_t count) {
  by_vectors(count, [&](int64_t i, int64_t lanes) HWY_ATTR {
    const Tag tag;
    const Vector g = load_lanes(gate + i, lanes);
    const Vector e = exp2(hn::Mul(hn::Abs(g), hn::Set(tag, -kLog2E)));
    const Vector above = hn::IfThenElse(hn::Lt(g, hn::Zero(tag)), hn::Mul(g, e), g);
    const Vector silu = hn::Div(above, hn::Add(e, hn::Set(tag, 1)));
    store_lanes(hn::Mul(silu, load_lanes(up + i, lanes)), y + i, lanes);
  });
}

void add_scaled(const float* a, const float* b, float scale, float* y, int64_t count) {
  by_vectors(count, [&](int64_t i, int64_t lanes) HWY_ATTR {
    const Vector sum =
        hn::MulAdd(load_lanes(b + i, lanes), hn::Set(Tag(), scale), load_lanes(a + i, lanes));
    store_lanes(sum, y + i, lanes);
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
  for (; i + 4 * kLanes <= rows.width; i += 4 * kLanes)
    mix_some_columns<4>(rows, i, kLanes, weights, y);
  for (; i < rows.width; i += kLanes)
    mix_some_columns<1>(rows, i, std::min(kLanes, rows.width - i), weights, y);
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
