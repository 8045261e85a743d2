// The scales and zero points of a panel's groups, as vectors. As Highway requires, the guard lets
// it be included once for each instruction set.
#if defined(SWITCHYARD_SIMD_GROUPS) == defined(HWY_TARGET_TOGGLE)
#ifdef SWITCHYARD_SIMD_GROUPS
#undef SWITCHYARD_SIMD_GROUPS
#else
#define SWITCHYARD_SIMD_GROUPS
#endif

#include <hwy/highway.h>

#include "kernels/cpu/simd_packed.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using PanelTag = hn::CappedTag<float, kPanel / 2>;
using PanelVector = hn::Vec<PanelTag>;

inline constexpr int64_t kPanelLanes = hn::MaxLanes(PanelTag());

// `index` is the group times kPanel, plus the first output.
HWY_INLINE PanelVector load_scales(const Panels& w, int64_t index) {
  if (w.scales != nullptr) return hn::LoadU(PanelTag(), w.scales + index);
  const auto* halves = reinterpret_cast<const hwy::float16_t*>(w.half_scales) + index;
  return hn::PromoteTo(PanelTag(), hn::LoadU(hn::Rebind<hwy::float16_t, PanelTag>(), halves));
}

template <int Bits>
HWY_INLINE PanelVector load_zeros(const Panels& w, int64_t index) {
  if (w.zeros == nullptr) return hn::Set(PanelTag(), 1 << (Bits - 1));
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, PanelTag>(), w.zeros + index);
  return hn::ConvertTo(PanelTag(), hn::PromoteTo(hn::RebindToSigned<PanelTag>(), bytes));
}

HWY_INLINE void prefetch_group(const Panels& w, int64_t index) {
  if (w.half_scales != nullptr) __builtin_prefetch(w.half_scales + index);
  if (w.scales != nullptr) __builtin_prefetch(w.scales + index);
  if (w.zeros != nullptr) __builtin_prefetch(w.zeros + index);
}

HWY_INLINE void add_to(float* total, PanelVector sum) {
  hn::StoreU(hn::Add(sum, hn::LoadU(PanelTag(), total)), PanelTag(), total);
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
