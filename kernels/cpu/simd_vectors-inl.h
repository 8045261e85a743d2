// Vectors of floats: loading and storing them in either dtype, multiplying pairs of bfloat16
// numbers, and an exponential. As Highway requires, the guard lets it be included once for each
// instruction set.
#if defined(SWITCHYARD_SIMD_VECTORS) == defined(HWY_TARGET_TOGGLE)
#ifdef SWITCHYARD_SIMD_VECTORS
#undef SWITCHYARD_SIMD_VECTORS
#else
#define SWITCHYARD_SIMD_VECTORS
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <numbers>
#include <type_traits>

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr int64_t kLanes = hn::MaxLanes(Tag());

inline constexpr int64_t whole_vectors(int64_t count) {
  return (count + kLanes - 1) / kLanes * kLanes;
}

// At most `count` lanes; the others load as zero. Debian 12's Highway has no operations for it.
#if HWY_MAJOR > 1 || HWY_MINOR > 0
HWY_INLINE Vector load_first(const float* from, int64_t count) {
  return hn::LoadN(Tag(), from, count);
}

HWY_INLINE void store_first(Vector v, float* to, int64_t count) { hn::StoreN(v, Tag(), to, count); }
#else
HWY_INLINE Vector load_first(const float* from, int64_t count) {
  if (count >= kLanes) return hn::LoadU(Tag(), from);
  float lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return hn::LoadU(Tag(), lanes);
}

HWY_INLINE void store_first(Vector v, float* to, int64_t count) {
  if (count >= kLanes) return hn::StoreU(v, Tag(), to);
  float lanes[kLanes];
  hn::StoreU(v, Tag(), lanes);
  std::copy_n(lanes, count, to);
}
#endif

HWY_INLINE float sum_of_lanes(Vector v) { return hn::GetLane(hn::SumOfLanes(Tag(), v)); }

using Bits = hn::RebindToUnsigned<Tag>;
using Halves = hn::Rebind<uint16_t, Tag>;

// Each element in the low half of a lane.
HWY_INLINE hn::Vec<Bits> load_bits(const BFloat16* from) {
  return hn::PromoteTo(Bits(), hn::LoadU(Halves(), reinterpret_cast<const uint16_t*>(from)));
}

HWY_INLINE Vector load_floats(const float* from) { return hn::LoadU(Tag(), from); }

HWY_INLINE Vector load_floats(const BFloat16* from) {
  return hn::BitCast(Tag(), hn::ShiftLeft<16>(load_bits(from)));
}

HWY_INLINE Vector load_first(const BFloat16* from, int64_t count) {
  if (count >= kLanes) return load_floats(from);
  BFloat16 lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return load_floats(lanes);
}

HWY_INLINE void store_floats(Vector v, float* to) { hn::StoreU(v, Tag(), to); }

// It rounds to the nearest, and a tie to the even one.
HWY_INLINE void store_floats(Vector v, BFloat16* to) {
#if HWY_NATIVE_DOT_BF16
  const auto rounded = hn::BitCast(Halves(), hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, Tag>(), v));
#else
  const Bits tag;
  const auto bits = hn::BitCast(tag, v);
  const auto half =
      hn::Add(hn::Set(tag, 0x7FFF), hn::And(hn::ShiftRight<16>(bits), hn::Set(tag, 1)));
  const auto upper = hn::IfThenElse(hn::RebindMask(tag, hn::Eq(v, v)),
                                    hn::ShiftRight<16>(hn::Add(bits, half)), hn::Set(tag, 0x7FC0));
  const auto rounded = hn::DemoteTo(Halves(), hn::BitCast(hn::RebindToSigned<Tag>(), upper));
#endif
  hn::StoreU(rounded, Halves(), reinterpret_cast<uint16_t*>(to));
}

HWY_INLINE void store_first(Vector v, BFloat16* to, int64_t count) {
  if (count >= kLanes) return store_floats(v, to);
  BFloat16 lanes[kLanes];
  store_floats(v, lanes);
  std::copy_n(lanes, count, to);
}

// Calls body(load, store) once per vector. The tail goes through the same arithmetic.
template <typename Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    body([&](const auto* from) HWY_ATTR { return load_floats(from + i); },
         [&](Vector v, auto* to) HWY_ATTR { store_floats(v, to + i); });
  }
  if (i == count) return;
  body([&](const auto* from) HWY_ATTR { return load_first(from + i, count - i); },
       [&](Vector v, auto* to) HWY_ATTR { store_first(v, to + i, count - i); });
}

// Matmuls move their operands as words of 32 bits, in vectors of floats. A word is one float, or
// two bfloat16 numbers that follow each other in a sum, the earlier in its low half. So the same
// tiles and transposes serve both dtypes, and the template parameter `Element` says which it is.
template <typename Element>
inline constexpr int64_t kPerWord = std::is_same_v<Element, float> ? 1 : 2;

#if HWY_NATIVE_DOT_BF16
inline constexpr bool kHasBFloat16Instructions = true;
#else
inline constexpr bool kHasBFloat16Instructions = false;
#endif
// Without the instructions, widening the operands once is faster. x86's oldest target emulates them
// all the same, so that the tests reach this code on every machine.
inline constexpr bool kMultipliesPairs =
    kHasBFloat16Instructions || (HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2);

// Adds the products of each word's elements to `sum`.
template <typename Element>
HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
  if constexpr (std::is_same_v<Element, float>) {
    return hn::MulAdd(a, b, sum);
  } else {
#if HWY_NATIVE_DOT_BF16
    const hn::Repartition<hwy::bfloat16_t, Tag> pairs;
    Vector unused = hn::Zero(Tag());
    return hn::ReorderWidenMulAccumulate(Tag(), hn::BitCast(pairs, a), hn::BitCast(pairs, b), sum,
                                         unused);
#else
    const auto low = [](Vector v) HWY_ATTR {
      return hn::BitCast(Tag(), hn::ShiftLeft<16>(hn::BitCast(Bits(), v)));
    };
    const Vector high = hn::BitCast(Tag(), hn::Set(Bits(), 0xFFFF0000));
    return hn::MulAdd(low(a), low(b), hn::MulAdd(hn::And(a, high), hn::And(b, high), sum));
#endif
  }
}

// The words that pair each element of one row with that of the next. A null row holds zeros.
HWY_INLINE Vector load_pairs(const BFloat16* first, const BFloat16* second) {
  const auto low = first != nullptr ? load_bits(first) : hn::Zero(Bits());
  return hn::BitCast(Tag(),
                     second != nullptr ? hn::Or(low, hn::ShiftLeft<16>(load_bits(second))) : low);
}

// The words that pair the lanes of two vectors. It rounds to the nearest, and a tie away from zero.
HWY_INLINE Vector to_pairs(Vector first, Vector second) {
  const auto rounded = [](Vector v) HWY_ATTR {
    return hn::Add(hn::BitCast(Bits(), v), hn::Set(Bits(), 0x8000));
  };
  return hn::BitCast(Tag(), hn::OrAnd(hn::ShiftRight<16>(rounded(first)), rounded(second),
                                      hn::Set(Bits(), 0xFFFF0000)));
}

// 2^x for x below 127, within 2 ulp, by the series of 2^r for |r| <= 1/2. A NaN stays one. Results
// far above the subnormals are already 0, since those would slow the products after.
// For a result that will be rounded to bfloat16, a shorter polynomial is within 0.008%.
template <bool ForBFloat16 = false>
HWY_INLINE Vector exp2(Vector x) {
  const Tag tag;
  // Adding it leaves the biased exponent in the low bits.
  const Vector rounder = hn::Set(tag, 0x1.8p23F + 127);
  const Vector shifted = hn::Add(x, rounder);
  const Vector r = hn::Sub(x, hn::Sub(shifted, rounder));
  Vector power = hn::Set(tag, ForBFloat16 ? 5.517177e-2F : 1.5461e-4F);
  if constexpr (ForBFloat16) {
#pragma GCC unroll 3
    for (const float term : {0.24261158F, 0.69326101F, 0.99992805F})
      power = hn::MulAdd(power, r, hn::Set(tag, term));
  } else {
#pragma GCC unroll 6
    for (const float term :
         {1.3400432e-3F, 9.6180568e-3F, 5.5503272e-2F, 0.24022651F, 0.69314720F, 1.0F})
      power = hn::MulAdd(power, r, hn::Set(tag, term));
  }
  const auto exponent = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Tag>(), shifted));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(tag, -86)),
                            hn::Mul(power, hn::BitCast(tag, exponent)));
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Tag tag;
  const Vector one = hn::Set(tag, 1);
  const Vector small = exp2(hn::Mul(hn::Abs(x), hn::Set(tag, -kLog2E)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(tag)), small, one), hn::Add(small, one));
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
