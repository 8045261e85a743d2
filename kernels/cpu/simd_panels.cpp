// Products that read a PackedMatrix where it lies. Its panels are already in the order that a tile
// of sums needs, so one row streams the weights once, and many rows pack nothing.

// With these passes, GCC copies or spills every integer sum in every step of the inner loop.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-tree-pre", "no-tree-reassoc", "no-tree-ter")
#endif

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/cpu/simd_packed.h"
#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_panels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/cpu/simd_groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

using IntTag = hn::RebindToSigned<PanelTag>;
using Ints = hn::Vec<IntTag>;

constexpr int64_t kDepth = 256;            // The inputs of a run of weights, which stays in L1.
constexpr int64_t kBlockRows = 128;        // The most rows that meet one run,
constexpr int64_t kBlockFloats = 1 << 17;  // and about their size, which stays in L2.
constexpr int64_t kLineWords = 16;
constexpr int64_t kWordsAhead = 2048;  // How far a few rows prefetch. Many fetch the next run.
constexpr int64_t kGroupsAhead = 8;
constexpr bool kIsWide = 2 * kPanelLanes == kPanel;

// No sum of products exceeds the product of the two norms (Cauchy-Schwarz), and these keep that
// below 2^31, with room for rounding. Codes of up to 8 bits cannot reach it in kLongestSpan terms.
constexpr float kWeightNorm = 32700;
constexpr float kInputNorm = 65400;
constexpr float kSmallestSpan = 1e-15F;  // Smaller ones are scaled as if they were this large.

// Some rows of x, in the forms that a kernel reads.
struct Inputs {
  struct Scale {
    float unit;  // What the integer 1 stands for.
    float sum;   // Of the rounded values.
  };

  const float* floats;
  const int16_t* levels;  // In the order in which a kernel pairs them.
  const Scale* scales;    // One for each `span` inputs.
  int64_t span;
};

// The inputs from `first` to `end`, of the rows from `row` on.
struct Tile {
  const Inputs& x;
  const Panels& panel;
  int64_t row;
  int64_t first;
  int64_t end;
  int64_t ahead;  // The weights this many words on are brought into the cache.
  float (*totals)[kPanel];
};

template <int64_t Rows>
constexpr int64_t kVectors = kIsWide || Rows > 1 ? 2 : 4;
// A few sums would each wait for their last step, so those come in two halves.
template <int64_t Rows>
constexpr int64_t kChains = Rows * kVectors<Rows> <= 4 ? 2 : 1;

// Calls f(i) for each constant i below Count, which lets arrays of vectors stay in registers.
template <int64_t Count, typename F>
HWY_INLINE void unrolled(const F& f) {
  if constexpr (Count > 0) {
    unrolled<Count - 1>(f);
    f(std::integral_constant<int64_t, Count - 1>());
  }
}
#define SWITCHYARD_STEP HWY_ATTR __attribute__((always_inline))

// A row or two use each weight once, which then should not push all else out of the caches.
template <int64_t Rows>
HWY_INLINE void prefetch_words(const uint32_t* words) {
  for (int64_t i = 0; i < kVectors<Rows> * kPanelLanes; i += kLineWords)
    __builtin_prefetch(words + i, 0, Rows <= 2 ? 0 : 3);
}

HWY_INLINE Ints load_words(const uint32_t* words) {
  return hn::LoadU(IntTag(), reinterpret_cast<const int32_t*>(words));
}

// Float32 inputs by weights that are widened in registers.
template <Element Type>
struct FloatKernel {
  static constexpr int64_t kRows = kIsWide ? 8 : 6;
  static constexpr int64_t kPerWord = Type == Element::kFloat32 ? 1 : 2;

  static Inputs prepare(const float* x, int64_t /*rows*/, const Panels& /*w*/) { return {x}; }

  // The weights of input `i` among those that a row of words holds.
  static HWY_INLINE PanelVector load(const uint32_t* words, int64_t lane, int64_t i) {
    const PanelTag tag;
    if constexpr (Type == Element::kFloat32) {
      return hn::BitCast(tag, load_words(words + lane));
    } else if constexpr (Type == Element::kFloat16) {
      const auto* halves = reinterpret_cast<const hwy::float16_t*>(words) + i * kPanel + lane;
      return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<hwy::float16_t, PanelTag>(), halves));
    } else {
      const Ints pair = load_words(words + lane);
      return hn::BitCast(
          tag, i == 0 ? hn::ShiftLeft<16>(pair) : hn::And(pair, hn::Set(IntTag(), -0x10000)));
    }
  }

  template <int64_t Rows>
  static HWY_NOINLINE void multiply(const Tile& tile, int64_t lane) {
    constexpr int64_t kWidth = kVectors<Rows>;
    constexpr int64_t kParts = std::min(kChains<Rows>, kPerWord);
    const int64_t stride = tile.panel.inputs;
    const int64_t ahead = tile.ahead + lane;
    const float* x = tile.x.floats + tile.row * stride + tile.first;
    const float* end = x + (tile.end - tile.first);
    const uint32_t* words = tile.panel.words + tile.first / kPerWord * kPanel;
    PanelVector sums[kParts][Rows * kWidth];
    unrolled<kParts * Rows * kWidth>(
        [&](auto i) SWITCHYARD_STEP { sums[i % kParts][i / kParts] = hn::Zero(PanelTag()); });
    for (; x < end; x += kPerWord, words += kPanel) {
      prefetch_words<Rows>(words + ahead);
      unrolled<kPerWord>([&](auto k) SWITCHYARD_STEP {
        PanelVector w[kWidth];
        unrolled<kWidth>([&](auto v)
                             SWITCHYARD_STEP { w[v] = load(words, lane + v * kPanelLanes, k); });
        unrolled<Rows * kWidth>([&](auto i) SWITCHYARD_STEP {
          PanelVector& sum = sums[k % kParts][i];
          sum = hn::MulAdd(hn::Set(PanelTag(), x[i / kWidth * stride + k]), w[i % kWidth], sum);
        });
      });
    }
    float* totals = tile.totals[tile.row] + lane;
    unrolled<Rows * kWidth>([&](auto i) SWITCHYARD_STEP {
      add_to(totals + i / kWidth * kPanel + i % kWidth * kPanelLanes,
             kParts == 1 ? sums[0][i] : hn::Add(sums[0][i], sums[kParts - 1][i]));
    });
  }
};

HWY_INLINE float norm_of(const float* x, int64_t span) {
  PanelVector squares = hn::Zero(PanelTag());
  for (int64_t i = 0; i < span; i += kPanelLanes) {
    const PanelVector value = hn::LoadU(PanelTag(), x + i);
    squares = hn::MulAdd(value, value, squares);
  }
  return hn::GetLane(hn::Sqrt(hn::SumOfLanes(PanelTag(), squares)));
}

// Returns the sums of the levels in each lane. A NaN or an infinity makes its lane's a NaN.
HWY_INLINE PanelVector round_span(const float* x, int64_t span, float unit, int16_t* levels) {
  const hn::Rebind<int16_t, PanelTag> narrow;
  const PanelVector inverse = hn::Set(PanelTag(), 1 / unit);
  PanelVector sum = hn::Zero(PanelTag());
  for (int64_t i = 0; i < span; i += kPanelLanes) {
    const PanelVector level = hn::Round(hn::Mul(hn::LoadU(PanelTag(), x + i), inverse));
    sum = hn::Add(sum, level);
    hn::StoreU(hn::DemoteTo(narrow, hn::ConvertTo(IntTag(), level)), narrow, levels + i);
  }
  return sum;
}

#if HWY_TARGET != HWY_SCALAR  // Its vectors cannot hold a pair.

HWY_INLINE float largest_of(const float* x, int64_t span) {
  PanelVector largest = hn::Set(PanelTag(), kSmallestSpan);
  for (int64_t i = 0; i < span; i += kPanelLanes)
    largest = hn::Max(largest, hn::Abs(hn::LoadU(PanelTag(), x + i)));
  return hn::GetLane(hn::MaxOfLanes(PanelTag(), largest));
}

template <typename T>
T* scratch(int64_t count) {
  thread_local std::vector<T> memory;
  if (std::ssize(memory) < count) memory.resize(count);
  return memory.data();
}

// A tile of sums of products of 16-bit pairs. Some instruction sets keep each in two vectors.
template <int64_t Rows>
class PairSums {
 public:
  static constexpr int64_t kWidth = kVectors<Rows>;

  HWY_INLINE PairSums() {
    unrolled<kChains<Rows> * kCount>(
        [&](auto i) SWITCHYARD_STEP { first_[i] = second_[i] = hn::Zero(IntTag()); });
  }

  template <int64_t Step>
  HWY_INLINE void add(const int16_t* x, int64_t stride, const Ints (&w)[kWidth]) {
    const hn::Repartition<int16_t, IntTag> halves;
    unrolled<kCount>([&](auto i) SWITCHYARD_STEP {
      const int64_t at = Step % kChains<Rows> * kCount + i;
      int32_t pair = 0;
      std::memcpy(&pair, x + i / kWidth * stride, sizeof pair);
      first_[at] = hn::ReorderWidenMulAccumulate(IntTag(), hn::BitCast(halves, w[i % kWidth]),
                                                 hn::BitCast(halves, hn::Set(IntTag(), pair)),
                                                 first_[at], second_[at]);
    });
  }

  HWY_INLINE Ints operator[](int64_t i) const {
    const Ints sum = hn::RearrangeToOddPlusEven(first_[i], second_[i]);
    if constexpr (kChains<Rows> == 1)
      return sum;
    else
      return hn::Add(sum, hn::RearrangeToOddPlusEven(first_[kCount + i], second_[kCount + i]));
  }

 private:
  static constexpr int64_t kCount = Rows * kWidth;

  Ints first_[kChains<Rows> * kCount];
  Ints second_[kChains<Rows> * kCount];
};

// Inputs that are rounded to 16-bit integers, by codes. A span's sum is exact in 32 bits, and
// then takes its two scales and its zero point: sum s (q - z) x = s (sum q x - z sum x).
template <int Bits>
struct IntegerKernel {
  static constexpr int64_t kRows = kIsWide ? 8 : 4;
  static constexpr int64_t kRun = 32 / std::gcd(32, Bits);  // The fewest codes in whole words.
  static constexpr int64_t kWords = kRun * Bits / 32;
  // Code i of a run pairs with code i + kPairs, which has the same place in another half word.
  static constexpr int64_t kPairs = kRun / 2;

  static Inputs prepare(const float* x, int64_t rows, const Panels& w) {
    const int64_t span = w.input_span();
    auto* levels = scratch<int16_t>(rows * w.inputs);
    auto* scales = scratch<Inputs::Scale>(rows * w.inputs / span);
    // Three loops, so that the processor overlaps the slow steps of several spans.
    for (int64_t i = 0; i < rows * w.inputs / span; ++i) {
      const float* own = x + i * span;
      const float unit = largest_of(own, span) * (1.0F / INT16_MAX);
      scales[i].unit = Bits == 16 ? std::max(norm_of(own, span) * (1 / kInputNorm), unit) : unit;
    }
    for (int64_t i = 0; i < rows * w.inputs / span; ++i) {
      const PanelVector sum = round_span(x + i * span, span, scales[i].unit, levels + i * span);
      if (Bits < 16) scales[i].sum = scales[i].unit * hn::GetLane(hn::SumOfLanes(PanelTag(), sum));
    }
    for (int64_t run = 0; kPairs > 1 && run < rows * w.inputs; run += kRun) {
      int16_t in_order[kRun];
      std::copy_n(levels + run, kRun, in_order);
      for (int64_t i = 0; i < kRun; ++i) levels[run + i] = in_order[i % 2 * kPairs + i / 2];
    }
    return {.levels = levels, .scales = scales, .span = span};
  }

  using HalfTag = hn::Repartition<uint16_t, IntTag>;

  // Half word i of a run, below half word i + kWords.
  static HWY_INLINE hn::Vec<HalfTag> load_halves(const uint32_t* words, int64_t i) {
    const auto word = [&](int64_t half)
                          SWITCHYARD_STEP { return load_words(words + half / 2 * kPanel); };
    const auto as_halves = [](Ints v) SWITCHYARD_STEP { return hn::BitCast(HalfTag(), v); };
    if (kWords == 1) return as_halves(word(0));
    if (i % 2 == 0) return hn::OddEven(as_halves(word(i + kWords)), as_halves(word(i)));
    return hn::OddEven(as_halves(hn::ShiftLeft<16>(word(i + kWords))),
                       as_halves(hn::ShiftRight<16>(word(i))));
  }

  template <int Pair>
  static HWY_INLINE Ints load_codes(const uint32_t* words) {
    constexpr int kHalf = Pair * Bits / 16;
    constexpr int kShift = Pair * Bits % 16;
    auto codes = load_halves(words, kHalf);
    if constexpr (kShift > 0) codes = hn::ShiftRight<kShift>(codes);
    if constexpr (kShift + Bits > 16)
      codes = hn::Or(codes, hn::ShiftLeft<16 - kShift>(load_halves(words, kHalf + 1)));
    if constexpr (kShift + Bits != 16) codes = hn::And(codes, hn::Set(HalfTag(), (1 << Bits) - 1));
    return hn::BitCast(IntTag(), codes);
  }

  template <int64_t Rows>
  static HWY_NOINLINE void multiply(const Tile& tile, int64_t lane) {
    constexpr int64_t kWidth = kVectors<Rows>;
    const PanelTag tag;
    const Panels panel = tile.panel;
    const int64_t span = tile.x.span;
    const int64_t stride = panel.inputs;
    const int64_t spans = panel.inputs / span;
    const int64_t ahead = tile.ahead;
    const int16_t* x = tile.x.levels + tile.row * stride + tile.first;
    const Inputs::Scale* scales = tile.x.scales + tile.row * spans + tile.first / span;
    const uint32_t* words = panel.words + tile.first / kRun * kWords * kPanel + lane;
    float* totals = tile.totals[tile.row] + lane;
    int64_t group = tile.first / panel.group_size;
    for (int64_t k = tile.first, end = tile.end; k < end; k += span, ++scales) {
      if (k == (group + 1) * panel.group_size) ++group;
      prefetch_group(panel, (group + kGroupsAhead) * kPanel);
      PairSums<Rows> sums;
      for (const int16_t* stop = x + span; x < stop; x += kRun, words += kWords * kPanel) {
        for (int64_t i = 0; i < kWords; ++i) prefetch_words<Rows>(words + i * kPanel + ahead);
        unrolled<kPairs>([&](auto pair) SWITCHYARD_STEP {
          constexpr int kPair = decltype(pair)::value;
          Ints w[kWidth];
          unrolled<kWidth>(
              [&](auto v) SWITCHYARD_STEP { w[v] = load_codes<kPair>(words + v * kPanelLanes); });
          sums.template add<kPair>(x + 2 * kPair, stride, w);
        });
      }
      unrolled<kWidth>([&](auto v) SWITCHYARD_STEP {
        const int64_t index = group * kPanel + lane + v * kPanelLanes;
        const PanelVector scale = load_scales(panel, index);
        const PanelVector zero = load_zeros<Bits>(panel, index);
        unrolled<Rows>([&](auto i) SWITCHYARD_STEP {
          const Inputs::Scale& of_x = scales[i * spans];
          PanelVector sum =
              hn::Mul(hn::ConvertTo(tag, sums[i * kWidth + v]), hn::Set(tag, of_x.unit));
          if (Bits < 16) sum = hn::NegMulAdd(zero, hn::Set(tag, of_x.sum), sum);
          float* total = totals + i * kPanel + v * kPanelLanes;
          hn::StoreU(hn::MulAdd(sum, scale, hn::LoadU(tag, total)), tag, total);
        });
      });
    }
  }
};

#endif

// Whole tiles, and then ever smaller ones.
template <typename Kernel, int64_t Rows>
HWY_INLINE void multiply_rows(Tile& tile, int64_t rows) {
  for (; tile.row + Rows <= rows; tile.row += Rows) {
    for (int64_t lane = 0; lane < tile.panel.outputs; lane += kVectors<Rows> * kPanelLanes)
      Kernel::template multiply<Rows>(tile, lane);
  }
  if constexpr (Rows > 1) multiply_rows<Kernel, (Rows > 4 ? 4 : Rows / 2)>(tile, rows);
}

template <typename Kernel>
void multiply_block(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride) {
  const Inputs inputs = Kernel::prepare(x, rows, w);
  const int64_t ahead = rows > Kernel::kRows ? kDepth * w.bits / 32 * kPanel : kWordsAhead;
  HWY_ALIGN float totals[kBlockRows][kPanel];
  for (int64_t j = 0; j < w.outputs; j += kPanel) {
    const Panels panel = w.part(j, kPanel);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t c = 0; c < kPanel; c += kPanelLanes)
        hn::Store(hn::Zero(PanelTag()), PanelTag(), totals[i] + c);
      for (int64_t c = 0; c < kPanel; c += kLineWords)
        __builtin_prefetch(y + i * y_stride + j + c, 1);
    }
    for (int64_t k = 0; k < w.inputs; k += kDepth) {
      Tile tile{inputs, panel, 0, k, std::min(k + kDepth, w.inputs), ahead, totals};
      multiply_rows<Kernel, Kernel::kRows>(tile, rows);
    }
    for (int64_t i = 0; i < rows; ++i) {
      float* row = y + i * y_stride + j;
      int64_t c = 0;
      for (; c + kPanelLanes <= panel.outputs; c += kPanelLanes)
        hn::StoreU(hn::Load(PanelTag(), totals[i] + c), PanelTag(), row + c);
      if (c < panel.outputs) std::copy_n(totals[i] + c, panel.outputs - c, row + c);
    }
  }
}

auto choose_kernel(const Panels& w) -> decltype(&simd::multiply_packed) {
#if HWY_TARGET != HWY_SCALAR
  if (w.input_span() > 0) {
    return w.bits == 2   ? multiply_block<IntegerKernel<2>>
           : w.bits == 3 ? multiply_block<IntegerKernel<3>>
           : w.bits == 4 ? multiply_block<IntegerKernel<4>>
           : w.bits == 8 ? multiply_block<IntegerKernel<8>>
                         : multiply_block<IntegerKernel<16>>;
  }
#endif
  switch (w.element) {
    case Element::kBfloat16:
      return multiply_block<FloatKernel<Element::kBfloat16>>;
    case Element::kFloat16:
      return multiply_block<FloatKernel<Element::kFloat16>>;
    case Element::kFloat32:
      return multiply_block<FloatKernel<Element::kFloat32>>;
    default:
      return simd::multiply_packed;
  }
}

}  // namespace

void multiply_panels(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride) {
  const auto multiply = choose_kernel(w);
  if (multiply == simd::multiply_packed) return multiply(x, rows, w, y, y_stride);
  constexpr int64_t kUnit = FloatKernel<Element::kFloat32>::kRows;
  const int64_t most =
      std::clamp(kBlockFloats / w.inputs, kBlockRows / 4, kBlockRows) / kUnit * kUnit;
  const int64_t blocks = (rows + most - 1) / most;
  const int64_t height = (rows + blocks * kUnit - 1) / (blocks * kUnit) * kUnit;
  for (int64_t i = 0; i < rows; i += height)
    multiply(x + i * w.inputs, std::min(height, rows - i), w, y + i * y_stride, y_stride);
}

void round_to_panel(const float* w, int64_t outputs, int64_t inputs, int64_t group_size,
                    uint32_t* words, float* scales) {
  int16_t levels[kLongestSpan];
  for (int64_t k = 0; k < inputs; k += group_size, scales += kPanel) {
    for (int64_t j = 0; j < outputs; ++j) {
      const float* group = w + j * inputs + k;
      // A power of two, which leaves most weights of few digits exact.
      const float least = std::max(norm_of(group, group_size), kSmallestSpan) * (1 / kWeightNorm);
      constexpr uint32_t kMantissa = (1 << 23) - 1;
      scales[j] = std::bit_cast<float>((std::bit_cast<uint32_t>(least) + kMantissa) & ~kMantissa);
      round_span(group, group_size, scales[j], levels);
      for (int64_t i = 0; i < group_size; i += 2)
        std::memcpy(words + (k + i) / 2 * kPanel + j, levels + i, sizeof *words);
    }
  }
}

#undef SWITCHYARD_STEP

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(multiply_panels);
void multiply_panels(const float* x, int64_t rows, const Panels& w, float* y, int64_t y_stride) {
  if (rows > 0) HWY_DYNAMIC_DISPATCH(multiply_panels)(x, rows, w, y, y_stride);
}

HWY_EXPORT(round_to_panel);
void round_to_panel(const float* w, int64_t outputs, int64_t inputs, int64_t group_size,
                    uint32_t* words, float* scales) {
  HWY_DYNAMIC_DISPATCH(round_to_panel)(w, outputs, inputs, group_size, words, scales);
}

}  // namespace switchyard::kernels::simd
#endif
