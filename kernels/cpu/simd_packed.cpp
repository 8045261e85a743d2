#include "kernels/cpu/simd_packed.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_packed.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/cpu/simd_groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

using Tag = PanelTag;
using Vector = PanelVector;

constexpr int64_t kLanes = kPanelLanes;
constexpr int64_t kStrip = 2 * kLanes;  // The outputs that are decoded together.
constexpr int64_t kTileRows = 4;
constexpr int64_t kFewRows = 2 * kTileRows;  // Beyond these, decoding only once is faster.
constexpr int64_t kSumDepth = 256;           // simd_gemm.cpp adds up sums of as many terms.

// One group of kLanes outputs.
template <int Bits>
class Decoder {
 public:
  HWY_INLINE Decoder(const Panels& w, int64_t index)
      : scale_(load_scales(w, index)),
        biased_zero_(hn::Add(hn::Set(Tag(), kBase), load_zeros<Bits>(w, index))) {}

  // A code q at the top of the mantissa of 2^Bits makes the float 2^Bits + q.
  HWY_INLINE Vector operator()(const uint32_t* words, uint64_t code) const {
    constexpr int kPlace = 23 - Bits;
    const hn::RebindToUnsigned<Tag> tag;
    const int shift = static_cast<int>(code * Bits % 32);
    words += code * Bits / 32 * kPanel;
    auto placed = shift <= kPlace ? hn::ShiftLeftSame(hn::LoadU(tag, words), kPlace - shift)
                                  : hn::ShiftRightSame(hn::LoadU(tag, words), shift - kPlace);
    if (32 % Bits != 0 && shift + Bits > 32)
      placed =
          hn::Or(placed, hn::ShiftLeftSame(hn::LoadU(tag, words + kPanel), kPlace + 32 - shift));
    if (Bits == 16) placed = hn::Xor(placed, hn::Set(tag, 1U << 22));  // Those are signed.
    const auto biased = hn::OrAnd(hn::Set(tag, std::bit_cast<uint32_t>(kBase)), placed,
                                  hn::Set(tag, ((1U << Bits) - 1) << kPlace));
    return hn::Mul(hn::Sub(hn::BitCast(Tag(), biased), biased_zero_), scale_);
  }

 private:
  static constexpr float kBase = 1 << Bits;

  Vector scale_;
  Vector biased_zero_;
};

// Calls use(k, left, right) with the weights of a strip, for each input k from `first` to `end`.
template <int Bits, typename Use>
HWY_INLINE void decode(const Panels& panel, int64_t lane, int64_t first, int64_t end, Use& use) {
  constexpr int64_t kRun = 32 / std::gcd(32, Bits);  // The fewest codes that fill whole words.
  const uint32_t* words = panel.words + lane;
  for (int64_t k = first, group = first / panel.group_size; k < end; ++group) {
    const Decoder<Bits> left(panel, group * kPanel + lane);
    const Decoder<Bits> right(panel, group * kPanel + lane + kLanes);
    const int64_t stop = std::min(end, (group + 1) * panel.group_size);
    while (k < stop) {
      if (k % kRun != 0 || k + kRun > stop) {
        use(k, left(words, k), right(words + kLanes, k));
        ++k;
        continue;
      }
      const uint32_t* run = words + k * Bits / 32 * kPanel;
#pragma GCC unroll 32
      for (int64_t i = 0; i < kRun; ++i) use(k + i, left(run, i), right(run + kLanes, i));
      k += kRun;
    }
  }
}

template <int64_t Rows>
struct Sums {
  HWY_INLINE Sums(const float* x, int64_t stride) : x(x), stride(stride) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < Rows; ++i) left[i] = right[i] = hn::Zero(Tag());
  }

  HWY_INLINE void operator()(int64_t k, Vector w_left, Vector w_right) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < Rows; ++i) {
      const Vector factor = hn::Set(Tag(), x[i * stride + k]);
      left[i] = hn::MulAdd(factor, w_left, left[i]);
      right[i] = hn::MulAdd(factor, w_right, right[i]);
    }
  }

  const float* x;
  int64_t stride;
  Vector left[Rows];
  Vector right[Rows];
};

struct Store {
  HWY_INLINE void operator()(int64_t k, Vector left, Vector right) const {
    hn::StoreU(left, Tag(), to + k * stride);
    hn::StoreU(right, Tag(), to + k * stride + kLanes);
  }

  float* to;
  int64_t stride;
};

template <int Bits, int64_t Rows>
HWY_NOINLINE void multiply_panel(const float* x, const Panels& panel, float* y, int64_t y_stride) {
  float totals[Rows][kPanel] = {};
  for (int64_t k = 0; k < panel.inputs; k += kSumDepth) {
    for (int64_t lane = 0; lane < panel.outputs; lane += kStrip) {
      Sums<Rows> sums(x, panel.inputs);
      decode<Bits>(panel, lane, k, std::min(k + kSumDepth, panel.inputs), sums);
#pragma GCC unroll 4
      for (int64_t i = 0; i < Rows; ++i) {
        add_to(totals[i] + lane, sums.left[i]);
        add_to(totals[i] + lane + kLanes, sums.right[i]);
      }
    }
  }
  for (int64_t i = 0; i < Rows; ++i) std::copy_n(totals[i], panel.outputs, y + i * y_stride);
}

template <int Bits>
HWY_NOINLINE void expand_panel(const Panels& panel, float* to, int64_t stride) {
  for (int64_t lane = 0; lane < kPanel; lane += kStrip) {
    Store store{to + lane, stride};
    decode<Bits>(panel, lane, 0, panel.inputs, store);
  }
}

struct Loops {
  decltype(&expand_panel<2>) expand;
  decltype(&multiply_panel<2, 1>) multiply[kTileRows];
};

template <int Bits>
constexpr Loops kLoops{expand_panel<Bits>,
                       {multiply_panel<Bits, 1>, multiply_panel<Bits, 2>, multiply_panel<Bits, 3>,
                        multiply_panel<Bits, 4>}};

const Loops& loops_for(int64_t bits) {
  return bits == 2   ? kLoops<2>
         : bits == 3 ? kLoops<3>
         : bits == 4 ? kLoops<4>
         : bits == 8 ? kLoops<8>
                     : kLoops<16>;
}

}  // namespace

void expand_packed(const Panels& w, float* to, int64_t stride) {
  for (int64_t j = 0; j < w.outputs; j += kPanel)
    loops_for(w.bits).expand(w.part(j, kPanel), to + j, stride);
}

namespace {

void multiply_in_registers(const float* x, int64_t rows, const Panels& w, float* y,
                           int64_t y_stride) {
  for (int64_t j = 0; j < w.outputs; j += kPanel) {
    for (int64_t i = 0; i < rows; i += kTileRows) {
      const auto tile = loops_for(w.bits).multiply[std::min(kTileRows, rows - i) - 1];
      tile(x + i * w.inputs, w.part(j, kPanel), y + i * y_stride + j, y_stride);
    }
  }
}

void multiply_by_tiles(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride) {
  constexpr int64_t kTileFloats = 1 << 17;  // They stay in L2.
  const int64_t width = std::clamp<int64_t>(kTileFloats / w.inputs / kPanel, 2, 8) * kPanel;
  thread_local std::vector<float> tile;
  tile.resize(std::max<size_t>(tile.size(), w.inputs * width));
  for (int64_t j = 0; j < w.outputs; j += width) {
    const Panels part = w.part(j, width);
    HWY_NAMESPACE::expand_packed(part, tile.data(), width);
    simd::multiply({{x, w.inputs, 1},
                    {tile.data(), width, 1},
                    {y + j, y_stride, 1},
                    rows,
                    part.outputs,
                    w.inputs});
  }
}

}  // namespace

void multiply_packed(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride) {
  (rows <= kFewRows ? multiply_in_registers : multiply_by_tiles)(x, rows, w, y, y_stride);
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

Panels Panels::part(int64_t first_output, int64_t count) const {
  const int64_t groups = (inputs + group_size - 1) / group_size;
  Panels result = *this;
  result.words += first_output * ((inputs * bits + 31) / 32);
  if (half_scales != nullptr) result.half_scales += first_output * groups;
  if (scales != nullptr) result.scales += first_output * groups;
  if (zeros != nullptr) result.zeros += first_output * groups;
  result.outputs = std::min(count, outputs - first_output);
  return result;
}

int64_t Panels::input_span() const {
  if (element != Element::kCode || !may_round_inputs) return 0;
  const int64_t span = std::gcd(std::gcd(std::min(group_size, inputs), inputs), kLongestSpan);
  return span >= (bits == 3 ? 32 : kShortestSpan) ? span : 0;
}

HWY_EXPORT(multiply_packed);
void multiply_packed(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride) {
  HWY_DYNAMIC_DISPATCH(multiply_packed)(x, rows, w, y, y_stride);
}

HWY_EXPORT(expand_packed);
void expand_packed(const Panels& w, float* to, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(expand_packed)(w, to, stride);
}

}  // namespace switchyard::kernels::simd
#endif
