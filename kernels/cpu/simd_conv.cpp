#include "kernels/cpu/simd_conv.h"

#include <vector>

#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_conv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

// The weights of the token that lies so far back.
template <typename Float>
HWY_INLINE Float* tap(Float* weights, const Convolution& c, int64_t back) {
  return weights + (c.taps - 1 - back) * c.channels;
}

template <typename Element, typename Load>
HWY_INLINE Vector sum_taps(const Convolution& c, const Element* x, int64_t seen, const Load& load) {
  Vector sum = hn::Zero(Tag());
  for (int64_t back = 0; back <= seen; ++back)
    sum = hn::MulAdd(load(tap(c.weights, c, back)), load(x - back * c.x_stride), sum);
  return sum;
}

template <typename Element>
void convolve_as(const Convolution c, Element* y) {
  for (int64_t t = c.first; t < c.end; ++t) {
    const Element* x = static_cast<const Element*>(c.x) + t * c.x_stride;
    const int64_t seen = c.seen[t];
    for_each_vector(c.channels, [&](auto load, auto store) HWY_ATTR {
      const Vector sum = sum_taps(c, x, seen, load);
      store(hn::Mul(sum, sigmoid(sum)), y + t * c.channels);
    });
  }
}

// It goes backwards, and keeps the gradients of the last few tokens' sums in a ring.
template <typename Element>
void differentiate_as(const Convolution c, const Element* dy, Element* dx, float* d_weights) {
  std::vector<float> ring(c.taps * c.channels);
  std::vector<const float*> later(c.taps);
  for (int64_t t = std::min(c.end + c.taps - 1, c.tokens) - 1; t >= c.first; --t) {
    const Element* x = static_cast<const Element*>(c.x) + t * c.x_stride;
    const int64_t seen = c.seen[t];
    float* d_sum = &ring[t % c.taps * c.channels];
    for_each_vector(c.channels, [&](auto load, auto store) HWY_ATTR {
      const Vector sum = sum_taps(c, x, seen, load);
      const Vector share = sigmoid(sum);
      const Vector slope = hn::MulAdd(hn::NegMulAdd(sum, share, sum), share, share);
      store(hn::Mul(load(dy + t * c.channels), slope), d_sum);
    });
    if (t >= c.end) continue;
    int64_t readers = 0;
    for (; readers < c.taps && t + readers < c.tokens && c.seen[t + readers] >= readers; ++readers)
      later[readers] = &ring[(t + readers) % c.taps * c.channels];
    for_each_vector(c.channels, [&](auto load, auto store) HWY_ATTR {
      const Vector value = load(x);
      Vector gradient = hn::Zero(Tag());
      for (int64_t back = 0; back < readers; ++back) {
        const Vector of_reader = load(later[back]);
        float* d_tap = tap(d_weights, c, back);
        gradient = hn::MulAdd(load(tap(c.weights, c, back)), of_reader, gradient);
        store(hn::MulAdd(value, of_reader, load(d_tap)), d_tap);
      }
      store(gradient, dx + t * c.channels);
    });
  }
}

}  // namespace

void convolve(const Convolution& c, void* y) {
  if (c.is_bfloat16) return convolve_as(c, static_cast<BFloat16*>(y));
  convolve_as(c, static_cast<float*>(y));
}

void differentiate_convolution(const Convolution& c, const void* dy, void* dx, float* d_weights) {
  if (c.is_bfloat16) {
    differentiate_as(c, static_cast<const BFloat16*>(dy), static_cast<BFloat16*>(dx), d_weights);
  } else {
    differentiate_as(c, static_cast<const float*>(dy), static_cast<float*>(dx), d_weights);
  }
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(convolve);
HWY_EXPORT(differentiate_convolution);

void convolve(const Convolution& c, void* y) { HWY_DYNAMIC_DISPATCH(convolve)(c, y); }
void differentiate_convolution(const Convolution& c, const void* dy, void* dx, float* d_weights) {
  HWY_DYNAMIC_DISPATCH(differentiate_convolution)(c, dy, dx, d_weights);
}

}  // namespace switchyard::kernels::simd
#endif
