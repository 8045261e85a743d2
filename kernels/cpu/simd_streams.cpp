// Loops that stream through memory.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_streams.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

template <typename Element>
HWY_INLINE void add_elements(float* sum, const Element* values, int64_t count) {
  for_each_vector(
      count, [&](auto load, auto store) HWY_ATTR { store(hn::Add(load(sum), load(values)), sum); });
}

template <typename Element>
double burn(int64_t iterations) {
  constexpr int kChains = 14;  // More than latency times ports on current cores.
  volatile float opaque = 0.5F;
  const Vector half = hn::Set(Tag(), opaque);
  Vector chains[kChains];
  for (Vector& chain : chains) chain = hn::Set(Tag(), opaque);
  for (int64_t i = 0; i < iterations; ++i) {
#pragma GCC unroll 14
    for (Vector& chain : chains) chain = multiply_add<Element>(half, half, chain);
  }
  for (const Vector& chain : chains) opaque = sum_of_lanes(chain);
  return 2.0 * kChains * kLanes * kPerWord<Element> * static_cast<double>(iterations);
}

}  // namespace

void adamw(const AdamWStep& given, float gradient_scale, float* weight, const float* gradient,
           float* mean, float* variance, BFloat16* rounded, int64_t count) {
  const AdamWStep step = given;  // A copy cannot alias the stores below.
  const auto all = [](float value) HWY_ATTR { return hn::Set(Tag(), value); };
  for_each_vector(count, [&](auto load, auto store) HWY_ATTR {
    const Vector g = hn::Mul(load(gradient), all(gradient_scale));
    const Vector m = hn::MulAdd(load(mean), all(step.beta1), hn::Mul(g, all(step.one_minus_beta1)));
    const Vector v = hn::MulAdd(load(variance), all(step.beta2),
                                hn::Mul(hn::Mul(g, g), all(step.one_minus_beta2)));
    const Vector spread = hn::MulAdd(hn::Sqrt(v), all(step.variance_unbias), all(step.eps));
    const Vector decayed = hn::Mul(load(weight), all(step.decay));
    const Vector updated = hn::NegMulAdd(hn::Div(m, spread), all(step.step_size), decayed);
    store(updated, weight);
    if (rounded != nullptr) store(updated, rounded);
    store(m, mean);
    store(v, variance);
  });
}

double sum_of_squares(const float* values, int64_t count) {
  constexpr int64_t kRun = 256;  // Short runs in float, their total in double.
  double total = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    Vector sum = hn::Zero(Tag());
    for_each_vector(std::min(kRun, count - start), [&](auto load, auto /*store*/) HWY_ATTR {
      const Vector value = load(values + start);
      sum = hn::MulAdd(value, value, sum);
    });
    total += sum_of_lanes(sum);
  }
  return total;
}

void add_floats(float* sum, const float* values, int64_t count) {
  add_elements(sum, values, count);
}

void add_widened(float* sum, const BFloat16* values, int64_t count) {
  add_elements(sum, values, count);
}

void round_into(BFloat16* rounded, const float* values, int64_t count) {
  for_each_vector(count, [&](auto load, auto store) HWY_ATTR { store(load(values), rounded); });
}

float to_softmax(float* values, int64_t count) {
  constexpr int64_t kRun = 1024;  // Short runs in float, their total in double.
  const Tag tag;
  const int64_t packed = count / kLanes * kLanes;
  Vector peaks = hn::Set(tag, values[0]);
  for (int64_t i = 0; i < packed; i += kLanes) peaks = hn::Max(peaks, hn::LoadU(tag, values + i));
  float peak = hn::GetLane(hn::MaxOfLanes(tag, peaks));
  for (int64_t i = packed; i < count; ++i) peak = std::max(peak, values[i]);

  double total = 0;
  for (int64_t start = 0; start < packed; start += kRun) {
    Vector sum = hn::Zero(tag);
#pragma GCC unroll 2
    for (int64_t i = start, end = std::min(start + kRun, packed); i < end; i += kLanes) {
      const Vector x = hn::Sub(hn::LoadU(tag, values + i), hn::Set(tag, peak));
      const Vector weight = exp2(hn::Mul(x, hn::Set(tag, kLog2E)));
      hn::StoreU(weight, tag, values + i);
      sum = hn::Add(sum, hn::MulAdd(x, hn::Zero(tag), weight));  // An infinity makes it NaN.
    }
    total += sum_of_lanes(sum);
  }
  for (int64_t i = packed; i < count; ++i) {
    const float x = values[i] - peak;
    values[i] = x < -60 ? 0 : std::exp(x);
    total += values[i] + x * 0;
  }
  const auto share = static_cast<float>(1 / total);
  for_each_vector(count, [&](auto load, auto store) HWY_ATTR {
    store(hn::Mul(load(values), hn::Set(Tag(), share)), values);
  });
  return static_cast<float>(peak + std::log(total));
}

void exp_less(float* values, int64_t count, float shift) {
  for_each_vector(count, [&](auto load, auto store) HWY_ATTR {
    const Vector x = hn::Sub(load(values), hn::Set(Tag(), shift));
    store(exp2(hn::Mul(x, hn::Set(Tag(), kLog2E))), values);
  });
}

double burn_flops(int64_t iterations, bool in_bfloat16) {
  return (in_bfloat16 && kHasBFloat16Instructions ? burn<BFloat16> : burn<float>)(iterations);
}

bool multiplies_bfloat16() { return kMultipliesPairs; }

bool has_bfloat16_instructions() { return kHasBFloat16Instructions; }

const char* instruction_set() { return hwy::TargetName(HWY_TARGET); }

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(adamw);
HWY_EXPORT(sum_of_squares);
HWY_EXPORT(add_floats);
HWY_EXPORT(add_widened);
HWY_EXPORT(round_into);
HWY_EXPORT(multiplies_bfloat16);
HWY_EXPORT(has_bfloat16_instructions);
HWY_EXPORT(to_softmax);
HWY_EXPORT(exp_less);
HWY_EXPORT(burn_flops);
HWY_EXPORT(instruction_set);

void adamw(const AdamWStep& step, float gradient_scale, float* weight, const float* gradient,
           float* mean, float* variance, BFloat16* rounded, int64_t count) {
  HWY_DYNAMIC_DISPATCH(adamw)(step, gradient_scale, weight, gradient, mean, variance, rounded,
                              count);
}
double sum_of_squares(const float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares)(values, count);
}
void add_into(float* sum, const float* values, int64_t count) {
  HWY_DYNAMIC_DISPATCH(add_floats)(sum, values, count);
}
void add_into(float* sum, const BFloat16* values, int64_t count) {
  HWY_DYNAMIC_DISPATCH(add_widened)(sum, values, count);
}
void round_into(BFloat16* rounded, const float* values, int64_t count) {
  HWY_DYNAMIC_DISPATCH(round_into)(rounded, values, count);
}
float to_softmax(float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(to_softmax)(values, count);
}
void exp_less(float* values, int64_t count, float shift) {
  HWY_DYNAMIC_DISPATCH(exp_less)(values, count, shift);
}
double burn_flops(int64_t iterations, bool in_bfloat16) {
  return HWY_DYNAMIC_DISPATCH(burn_flops)(iterations, in_bfloat16);
}
bool multiplies_bfloat16() { return HWY_DYNAMIC_DISPATCH(multiplies_bfloat16)(); }
bool has_bfloat16_instructions() { return HWY_DYNAMIC_DISPATCH(has_bfloat16_instructions)(); }
const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(instruction_set)(); }

}  // namespace switchyard::kernels::simd
#endif
