// FlashAttention (Dao et al., arXiv:2205.14135) for vector units. Scores are held as [keys,
// queries] with a query in each lane, so a softmax needs no sum across lanes, and keys and values
// are read where they lie. A tile's lanes are neighbouring positions of all the group's heads,
// which keeps the diagonal narrow. Keys that none of them sees are never touched.
//
// In bfloat16 each matmul needs its operands paired along the dimension that it sums over.
// Channels already are. Keys pair with their neighbours, so a block starts at an even key, and a
// lane pairs with the same lane of the next vector.
#include "kernels/cpu/simd_attention.h"

#include <cfloat>
#include <cmath>
#include <numbers>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_attention.cpp"
#include <hwy/foreach_target.h>

#include <hwy/aligned_allocator.h>

#include "kernels/cpu/simd_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

constexpr int64_t kQueries = kTileColumns;
constexpr int64_t kKeys = 16 * kTileRows;
constexpr float kLn2 = std::numbers::ln2_v<float>;

using Ints = hn::RebindToSigned<Tag>;
using Buffer = hwy::AlignedFreeUniquePtr<float[]>;

Buffer zeros(int64_t count) {
  Buffer buffer = hwy::AllocateAligned<float>(count);
  std::fill_n(buffer.get(), count, 0.0F);
  return buffer;
}

HWY_INLINE Vector all(float value) { return hn::Set(Tag(), value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Tag(), from); }
HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, Tag(), to); }

// Words, each of which is a float or a pair of bfloat16 numbers.
struct Words {
  float* at(int64_t row, int64_t column) const {
    return static_cast<float*>(data) + row * row_stride + column * column_stride;
  }
  Words t() const { return {data, column_stride, row_stride}; }

  void* data;
  int64_t row_stride;
  int64_t column_stride = 1;
};

// c[m, n] = a[m, depth] b[depth, n], with nothing packed. The rows of b are dense, and padded to
// whole vectors.
template <typename Element>
HWY_INLINE void multiply_in_place(const Words& a, const Words& b, const Words& c, int64_t m,
                                  int64_t n, int64_t depth, bool adds = false) {
  Tile tile{.a_step = a.column_stride,
            .b_step = b.row_stride,
            .depth = (depth + kPerWord<Element> - 1) / kPerWord<Element>,
            .adds = adds};
  for (int64_t i = 0; i < m; i += kTileRows) {
    for (int64_t r = 0, last = m - 1; r < kTileRows; ++r) {
      tile.a[r] = reinterpret_cast<const std::byte*>(a.at(std::min(i + r, last), 0));
      tile.c[r] = reinterpret_cast<std::byte*>(c.at(std::min(i + r, last), 0));
    }
    for (int64_t j = 0; j < n; j += kTileColumns) {
      multiply_tile<Element>(tile, std::min(kTileRows, m - i), b.at(0, j), j,
                             std::min(kTileColumns, n - j));
    }
  }
}

template <typename Element>
inline constexpr bool kInPairs = kPerWord<Element> == 2;

// Which query each lane holds, and which keys it sees.
struct Lanes {
  Lanes(const Attention& task, int64_t first, int64_t per_word)
      : count(std::min(kQueries, task.queries * task.heads - first)),
        padded(whole_vectors((count + per_word - 1) / per_word) * per_word),
        first_block(task.first_keys[first / task.heads] / per_word * per_word) {
    int64_t at = first / task.heads;
    for (int64_t i = 0, of = first % task.heads; i < padded; ++i) {
      position[i] = at;
      head[i] = of;
      first_key[i] = static_cast<int32_t>(task.first_keys[at]);
      end_key[i] = static_cast<int32_t>(task.keys - task.queries + at + 1);
      if (i + 1 >= count || ++of < task.heads) continue;
      of = 0;
      ++at;
    }
  }

  template <typename Element>
  Element* in(const Heads& x, int64_t lane) const {
    return static_cast<Element*>(x.data) + position[lane] * x.position_stride +
           head[lane] * x.head_stride;
  }
  int64_t end() const { return end_key[count - 1]; }

  // `scores` are those of the keys from `start` on.
  void mask(float* scores, int64_t start, int64_t keys) const {
    for (int64_t key = start; key < start + keys; ++key, scores += kQueries) {
      if (key >= first_key[count - 1] && key < end_key[0]) continue;
      const auto here = hn::Set(Ints(), static_cast<int32_t>(key));
      for (int64_t j = 0; j < padded; j += kLanes) {
        const auto is_seen = hn::AndNot(hn::Lt(here, hn::LoadU(Ints(), first_key + j)),
                                        hn::Lt(here, hn::LoadU(Ints(), end_key + j)));
        store(hn::IfThenElse(hn::RebindMask(Tag(), is_seen), load(scores + j), all(-INFINITY)),
              scores + j);
      }
    }
  }

  int64_t count;
  int64_t padded;       // The lanes past `count` repeat the last.
  int64_t first_block;  // The first key of the first block of keys that any query sees.
  int64_t position[kQueries];
  int64_t head[kQueries];
  int32_t first_key[kQueries];
  int32_t end_key[kQueries];
};

template <typename From, typename To>
HWY_INLINE void copy_scaled(const From* from, float factor, To* to, int64_t width) {
  int64_t c = 0;
  for (; c + kLanes <= width; c += kLanes)
    store_floats(hn::Mul(load_floats(from + c), all(factor)), to + c);
  if (c < width)
    store_first(hn::Mul(load_first(from + c, width - c), all(factor)), to + c, width - c);
}

// Pairs each channel of one row with that of another. A null row holds zeros.
HWY_INLINE void pair_rows(const BFloat16* first, const BFloat16* second, float* words,
                          int64_t width) {
  int64_t c = 0;
  for (; c + kLanes <= width; c += kLanes)
    store(load_pairs(first ? first + c : nullptr, second ? second + c : nullptr), words + c);
  if (c == width) return;
  const auto rest = [&](const BFloat16* row)
                        HWY_ATTR { return row ? load_first(row + c, width - c) : all(0); };
  store(to_pairs(rest(first), rest(second)), words + c);
}

// The channels of a tile's queries as words, both as [lanes, width] and as [width, lanes].
template <typename Element>
class Channels {
 public:
  explicit Channels(int64_t width)
      : width_(width),
        stride_(whole_vectors(width)),
        rows_(zeros(kQueries * stride_)),
        columns_(zeros(kQueries * stride_)) {}

  Words rows() const { return {rows_.get(), stride_}; }
  Words columns() const { return {columns_.get(), kQueries}; }

  // Only float32 takes the factor, since bfloat16 would be rounded again.
  void read(const Heads& x, const Lanes& lanes, float factor = 1) const {
    for (int64_t i = 0; i < lanes.padded; ++i) {
      if constexpr (kInPairs<Element>) {
        std::memcpy(rows().at(i, 0), lanes.in<Element>(x, i), width_ * sizeof(Element));
      } else {
        copy_scaled(lanes.in<Element>(x, i), factor, rows().at(i, 0), width_);
      }
    }
    transpose(rows(), lanes.padded, whole_vectors(width_ / kPerWord<Element>), columns());
  }

  // The same, but rows() is then paired across lanes, for sums over the queries.
  void read_both_ways(const Heads& x, const Lanes& lanes, float factor = 1) const {
    read(x, lanes, factor);
    if constexpr (kInPairs<Element>) {
      const auto row = [&](int64_t i) {
        return i < lanes.count ? lanes.in<Element>(x, i) : nullptr;
      };
      for (int64_t word = 0; word < lanes.padded / 2; ++word) {
        const int64_t lane = word + word / kLanes * kLanes;
        pair_rows(row(lane), row(lane + kLanes), rows().at(word, 0), width_);
      }
    }
  }

  // From float32 sums in columns(), with a factor for each lane.
  void write(const Heads& x, const Lanes& lanes, const float* factors) const {
    transpose(columns(), stride_, lanes.padded, rows());
    for (int64_t i = 0; i < lanes.count; ++i)
      copy_scaled(rows().at(i, 0), factors[i], lanes.in<Element>(x, i), width_);
  }

 private:
  static void transpose(const Words& from, int64_t rows, int64_t columns, const Words& to) {
    for (int64_t i = 0; i < rows; i += kLanes) {
      for (int64_t j = 0; j < columns; j += kLanes)
        transpose_square([&](int64_t r) { return from.at(i + r, j); }, to.at(j, i), to.row_stride);
    }
  }

  int64_t width_;
  int64_t stride_;
  Buffer rows_;
  Buffer columns_;
};

// Keys or values from `key` on, as [keys, width] for sums over the channels.
template <typename Element>
Words from_key(const Heads& x, int64_t key) {
  return {static_cast<Element*>(x.data) + key * x.position_stride,
          x.position_stride / kPerWord<Element>};
}

// Keys or values as [width, keys], for sums over the keys. Only bfloat16 needs a copy.
template <typename Element>
class AcrossKeys {
 public:
  AcrossKeys(const Attention& task, const Heads& x, int64_t width)
      : words_(from_key<Element>(x, 0)) {
    if constexpr (kInPairs<Element>) {
      copy_ = hwy::AllocateAligned<float>((task.keys + 1) / 2 * whole_vectors(width));
      words_ = {copy_.get(), whole_vectors(width)};
      for (int64_t key = task.first_keys[0] / 2 * 2; key < task.keys; key += 2) {
        const Element* row = static_cast<Element*>(x.data) + key * x.position_stride;
        pair_rows(row, key + 1 < task.keys ? row + x.position_stride : nullptr,
                  words_.at(key / 2, 0), width);
      }
    }
  }

  Words from(int64_t key) const {
    return Words{words_.at(key / kPerWord<Element>, 0), words_.row_stride}.t();
  }

 private:
  Buffer copy_;
  Words words_;
};

// Float32 queries carry the factor that brings scores to base 2. Other scores still need it.
template <typename Element>
HWY_INLINE Vector in_base_2(Vector scores, float factor) {
  return kInPairs<Element> ? hn::Mul(scores, all(factor)) : scores;
}

// Returns how many rows of scores there are: the last word's keys, if any are missing, are unseen.
template <typename Element>
int64_t score(const Attention& task, const Lanes& lanes, const Channels<Element>& q, int64_t start,
              int64_t keys, float* scores) {
  multiply_in_place<Element>(from_key<Element>(task.k, start), q.columns(), {scores, kQueries},
                             keys, lanes.padded, task.key_width);
  const int64_t rows = keys + keys % kPerWord<Element>;
  lanes.mask(scores, start, rows);
  return rows;
}

// One step of the running softmax, for one vector of lanes. The scores become words of weights.
// Returns the factor that brings earlier sums to the new peak.
template <typename Element>
HWY_INLINE Vector to_weights(float* scores, int64_t keys, float factor, float* peaks,
                             float* totals) {
  Vector peak = load(peaks);
  Vector other = peak;  // Two chains, since each step waits for the last.
  for (int64_t n = 0; n < keys; n += 2) {
    peak = hn::Max(peak, load(scores + n * kQueries));
    other = hn::Max(other, load(scores + std::min(n + 1, keys - 1) * kQueries));
  }
  peak = hn::Max(peak, other);
  const auto weight_of = [&](int64_t n) HWY_ATTR {
    return exp2<kInPairs<Element>>(
        in_base_2<Element>(hn::Sub(load(scores + n * kQueries), peak), factor));
  };
  Vector total = hn::Zero(Tag());
#pragma GCC unroll 4
  for (int64_t word = 0; word < keys / kPerWord<Element>; ++word) {
    const Vector weight = weight_of(word * kPerWord<Element>);
    if constexpr (kInPairs<Element>) {
      const Vector next = weight_of(2 * word + 1);
      store(to_pairs(weight, next), scores + word * kQueries);
      total = hn::Add(total, hn::Add(weight, next));
    } else {
      store(weight, scores + word * kQueries);
      total = hn::Add(total, weight);
    }
  }
  const Vector decay = exp2(in_base_2<Element>(hn::Sub(load(peaks), peak), factor));
  store(hn::MulAdd(load(totals), decay, total), totals);
  store(peak, peaks);
  return decay;
}

template <typename Element>
void attend_in(const Attention& task) {
  const float factor = task.scale * kLog2E;
  const Channels<Element> q(task.key_width);
  const Channels<Element> y(task.value_width);
  const AcrossKeys<Element> values(task, task.v, task.value_width);
  HWY_ALIGN float scores[kKeys * kQueries] = {};
  for (int64_t first = task.part * kQueries; first < task.queries * task.heads;
       first += task.parts * kQueries) {
    const Lanes lanes(task, first, kPerWord<Element>);
    q.read(task.q, lanes, factor);
    float peaks[kQueries];
    float totals[kQueries] = {};
    std::fill_n(peaks, kQueries, -FLT_MAX);
    for (int64_t start = lanes.first_block; start < lanes.end(); start += kKeys) {
      const int64_t keys =
          score(task, lanes, q, start, std::min(kKeys, lanes.end() - start), scores);
      const bool adds = start > lanes.first_block;
      for (int64_t j = 0; j < lanes.padded; j += kLanes) {
        const Vector decay = to_weights<Element>(scores + j, keys, factor, peaks + j, totals + j);
        for (int64_t c = 0; adds && c < task.value_width; ++c)
          store(hn::Mul(load(y.columns().at(c, j)), decay), y.columns().at(c, j));
      }
      multiply_in_place<Element>(values.from(start), {scores, kQueries}, y.columns(),
                                 task.value_width, lanes.padded, keys, adds);
    }
    for (int64_t i = 0; i < lanes.count; ++i) {
      *lanes.in<float>(task.log_sums, i) =
          std::fma(peaks[i], kInPairs<Element> ? task.scale : kLn2, std::log(totals[i]));
      totals[i] = 1 / totals[i];
    }
    y.write(task.y, lanes, totals);
  }
}

// One block of keys in the backward pass. Each array is [keys, lanes].
template <typename Element>
struct BackwardBlock {
  // Turns the scores into weights, and the weights' gradients into those of the scores.
  // Both become words for sums over the lanes, and by_keys() has the latter for sums over the keys.
  void apply_softmax(int64_t keys, int64_t lanes, float factor, const float* log_sums,
                     const float* means) {
    constexpr int64_t kStep = kPerWord<Element>;
    for (int64_t n = 0; n < keys; n += kStep) {
      for (int64_t j = 0; j < lanes; j += kStep * kLanes) {
        Vector weight[kStep][kStep];
        Vector gradient[kStep][kStep];
#pragma GCC unroll 4
        for (int64_t i = 0; i < kStep * kStep; ++i) {
          const int64_t lane = j + i % kStep * kLanes;
          const int64_t at = (n + i / kStep) * kQueries + lane;
          const Vector w = exp2<kInPairs<Element>>(hn::MulSub(
              load(weights + at), all(kInPairs<Element> ? factor : 1), load(log_sums + lane)));
          const Vector excess = hn::Sub(load(of_scores + at), load(means + lane));
          weight[i / kStep][i % kStep] = w;
          gradient[i / kStep][i % kStep] =
              hn::Mul(w, hn::Mul(excess, all(kInPairs<Element> ? factor * kLn2 : kLn2)));
        }
#pragma GCC unroll 2
        for (int64_t i = 0; i < kStep; ++i) {
          const int64_t at = (n + i) * kQueries + j / kStep;
          if constexpr (kInPairs<Element>) {
            store(to_pairs(weight[i][0], weight[i][1]), weights + at);
            store(to_pairs(gradient[i][0], gradient[i][1]), of_scores + at);
            store(to_pairs(gradient[0][i], gradient[1][i]),
                  paired_keys + n / 2 * kQueries + j + i * kLanes);
          } else {
            store(weight[0][0], weights + at);
            store(gradient[0][0], of_scores + at);
          }
        }
      }
    }
  }

  Words by_keys() { return {kInPairs<Element> ? paired_keys : of_scores, kQueries}; }

  HWY_ALIGN float weights[kKeys * kQueries] = {};
  HWY_ALIGN float of_scores[kKeys * kQueries] = {};
  HWY_ALIGN float paired_keys[kInPairs<Element> ? kKeys / 2 * kQueries : 1] = {};
};

template <typename Element>
void differentiate_in(const Attention& task, const AttentionGradients& gradients) {
  const float factor = task.scale * kLog2E;
  const Channels<Element> q(task.key_width);
  const Channels<Element> y(task.value_width);
  const Channels<Element> dy(task.value_width);
  const Channels<Element> dq(task.key_width);
  const AcrossKeys<Element> all_keys(task, task.k, task.key_width);
  BackwardBlock<Element> block;
  float factors[kQueries];
  std::fill_n(factors, kQueries, kInPairs<Element> ? 1 : factor);
  for (int64_t key = 0; key < task.keys; ++key) {
    std::fill_n(from_key<float>(gradients.k, key).at(0, 0), task.key_width, 0.0F);
    std::fill_n(from_key<float>(gradients.v, key).at(0, 0), task.value_width, 0.0F);
  }
  for (int64_t first = task.part * kQueries; first < task.queries * task.heads;
       first += task.parts * kQueries) {
    const Lanes lanes(task, first, kPerWord<Element>);
    const int64_t summed_lanes = kInPairs<Element> ? lanes.padded : lanes.count;
    q.read_both_ways(task.q, lanes, factor);
    y.read(task.y, lanes);
    dy.read_both_ways(gradients.y, lanes);
    float log_sums[kQueries];
    float means[kQueries];  // Of the weights' gradients, under those weights.
    for (int64_t i = 0; i < lanes.padded; ++i)
      log_sums[i] = *lanes.in<float>(task.log_sums, i) * kLog2E;
    for (int64_t j = 0; j < lanes.padded; j += kLanes) {
      Vector mean = hn::Zero(Tag());
      for (int64_t c = 0; c < task.value_width / kPerWord<Element>; ++c)
        mean = multiply_add<Element>(load(y.columns().at(c, j)), load(dy.columns().at(c, j)), mean);
      store(mean, means + j);
    }
    for (int64_t start = lanes.first_block; start < lanes.end(); start += kKeys) {
      const int64_t keys = std::min(kKeys, lanes.end() - start);
      const int64_t rows = score(task, lanes, q, start, keys, block.weights);
      multiply_in_place<Element>(from_key<Element>(task.v, start), dy.columns(),
                                 {block.of_scores, kQueries}, keys, lanes.padded, task.value_width);
      std::fill(block.of_scores + keys * kQueries, block.of_scores + rows * kQueries, 0.0F);
      block.apply_softmax(rows, lanes.padded, factor, log_sums, means);
      multiply_in_place<Element>({block.weights, kQueries}, dy.rows(),
                                 from_key<float>(gradients.v, start), keys, task.value_width,
                                 summed_lanes, true);
      multiply_in_place<Element>({block.of_scores, kQueries}, q.rows(),
                                 from_key<float>(gradients.k, start), keys, task.key_width,
                                 summed_lanes, true);
      multiply_in_place<Element>(all_keys.from(start), block.by_keys(), dq.columns(),
                                 task.key_width, lanes.padded, keys, start > lanes.first_block);
    }
    dq.write(gradients.q, lanes, factors);
  }
}

// Where there is no bfloat16 path, none is compiled.
using Narrow = std::conditional_t<kMultipliesPairs, BFloat16, float>;

}  // namespace

void attend(const Attention& task) {
  (task.is_bfloat16 ? attend_in<Narrow> : attend_in<float>)(task);
}

void differentiate(const Attention& task, const AttentionGradients& gradients) {
  (task.is_bfloat16 ? differentiate_in<Narrow> : differentiate_in<float>)(task, gradients);
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(attend);
HWY_EXPORT(differentiate);

void attend(const Attention& task) { HWY_DYNAMIC_DISPATCH(attend)(task); }
void differentiate(const Attention& task, const AttentionGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(differentiate)(task, gradients);
}

}  // namespace switchyard::kernels::simd
#endif
