// A blocked matmul after Goto and van de Geijn: a slab of b is packed to stay in L2, and a few rows
// of a meet every panel of that slab. Rows are gathered and summed on the way. `Element` is the
// dtype that the tiles multiply; an operand of another is widened as it is packed.
#include <bit>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_gemm.cpp"
#include <hwy/foreach_target.h>

#include <hwy/aligned_allocator.h>

#include "kernels/cpu/simd_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

constexpr int64_t kSlabDepth = 256;  // In words.
constexpr int64_t kSlabColumns = 256;
constexpr int64_t kSlabRows = 16 * kTileRows;
constexpr int64_t kSummedRows = 16 * kSlabRows;  // Of a bfloat16 result, held in float32 at once.
constexpr int64_t kLine = 64;                    // The bytes in a cache line.

// Asks for a block that is needed later, a few runs between one tile and the next. An expert's
// weights come from memory, and serve too few rows for the wait not to show.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Matrix& block, int64_t rows, int64_t columns, int64_t tiles)
      : block_(block.has_dense_rows() ? block : block.t()),
        runs_(block.has_dense_rows() ? rows : columns),
        length_((block.has_dense_rows() ? columns : rows) * block.element_size),
        per_tile_((runs_ + tiles - 1) / tiles) {
    if (!block_.has_dense_rows()) runs_ = 0;
  }

  HWY_INLINE void advance() {
    for (const int64_t end = std::min(run_ + per_tile_, runs_); run_ < end; ++run_) {
      const std::byte* start = block_.at(run_, 0);
      for (int64_t i = 0; i < length_; i += kLine) __builtin_prefetch(start + i, 0, 2);
    }
  }

 private:
  Matrix block_;
  int64_t runs_ = 0;
  int64_t length_ = 0;
  int64_t per_tile_ = 0;
  int64_t run_ = 0;
};

template <typename Element>
constexpr int64_t words_in(int64_t depth) {
  return (depth + kPerWord<Element> - 1) / kPerWord<Element>;
}

// The word of x[depth, columns] in row `word` of the words. An odd depth ends in a zero.
template <typename Element>
HWY_INLINE float word_at(const Matrix& x, int64_t depth, int64_t word, int64_t column) {
  if (!x.is_bfloat16()) return *x.at<const float>(word, column);
  const auto bits = [&](int64_t p) -> uint32_t {
    return p < depth ? x.at<const BFloat16>(p, column)->bits : 0;
  };
  return std::bit_cast<float>(kPerWord<Element> == 1 ? bits(word) << 16
                                                     : bits(2 * word) | bits(2 * word + 1) << 16);
}

// Where the words of a matrix go: into panels of [words, Width].
template <int64_t Width>
struct Panels {
  float* at(int64_t word, int64_t column) const {
    return data + (column - column % Width) * words + word * Width + column % Width;
  }

  float* data;
  int64_t words;
};

// Packs the whole vectors of a matrix with dense rows.
template <typename Element, typename Source, int64_t Width>
void pack_rows(const Matrix x, int64_t depth, int64_t columns, const Panels<Width> to) {
  for (int64_t word = 0; word < to.words; ++word) {
    const int64_t p = word * kPerWord<Element>;
    const Source* row = x.at<const Source>(p, 0);
    const Source* next =
        kPerWord<Element> == 2 && p + 1 < depth ? x.at<const Source>(p + 1, 0) : nullptr;
    const auto words_from = [&](int64_t j) HWY_ATTR {
      if constexpr (kPerWord<Element> == 2) {
        return load_pairs(row + j, next != nullptr ? next + j : nullptr);
      } else {
        return load_floats(row + j);
      }
    };
    int64_t j = 0;
    float* panel = to.at(word, 0);
    for (; j + Width <= columns; j += Width, panel += Width * to.words) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < Width; v += kLanes) store_floats(words_from(j + v), panel + v);
    }
    for (; j < columns; j += kLanes, panel += kLanes) store_floats(words_from(j), panel);
  }
}

// Packs the whole squares of a matrix with dense columns.
template <typename Element, int64_t Width>
void pack_columns(const Matrix x, int64_t words, int64_t columns, const Panels<Width> to) {
  HWY_ALIGN float widened[kLanes * kLanes];
  for (int64_t j = 0; j < columns; j += kLanes) {
    for (int64_t word = 0; word < words; word += kLanes) {
      const std::byte* corner = x.at(word * kPerWord<Element>, j);
      int64_t stride = x.column_stride;
      if (x.element_size != sizeof(Element)) {
        for (int64_t i = 0; i < kLanes; ++i)
          store_floats(load_floats(x.at<const BFloat16>(word, j + i)), widened + i * kLanes);
        corner = reinterpret_cast<const std::byte*>(widened);
        stride = kLanes * sizeof(float);
      }
      transpose_square(
          [&](int64_t i) { return reinterpret_cast<const float*>(corner + i * stride); },
          to.at(word, j), Width);
    }
  }
}

// Lays x[depth, columns] out as panels, the last vector padded with zeros.
template <typename Element, int64_t Width>
void pack(const Matrix x, int64_t depth, int64_t columns, const Panels<Width> to) {
  const int64_t whole = columns / kLanes * kLanes;
  int64_t packed_words = 0;
  if (x.has_dense_rows()) {
    packed_words = to.words;
    (x.is_bfloat16() ? pack_rows<Element, BFloat16, Width>
                     : pack_rows<Element, Element, Width>)(x, depth, whole, to);
  } else if (x.t().has_dense_rows() && x.columns == nullptr) {
    packed_words = depth / kPerWord<Element> / kLanes * kLanes;
    pack_columns<Element>(x, packed_words, whole, to);
  }
  for (int64_t j = 0; j < columns; j += kLanes) {
    for (int64_t word = j < whole ? packed_words : 0; word < to.words; ++word) {
      float* vector = to.at(word, j);
      for (int64_t i = 0; i < kLanes; ++i)
        vector[i] = j + i < columns ? word_at<Element>(x, depth, word, j + i) : 0;
    }
  }
}

// Copies a dense bfloat16 row that the tiles cannot read where it lies: it has to be widened, or to
// end in a whole word.
template <typename Element>
HWY_INLINE void copy_row(const BFloat16* row, int64_t depth, float* words) {
  if constexpr (kPerWord<Element> == 2) {
    words[depth / 2] = 0;
    std::memcpy(words, row, depth * sizeof(BFloat16));
  } else {
    for (int64_t p = 0; p < depth; p += kLanes)
      store_floats(load_first(row + p, depth - p), words + p);
  }
}

int64_t tiles_in(int64_t rows, int64_t columns) {
  return (rows + kTileRows - 1) / kTileRows * ((columns + kTileColumns - 1) / kTileColumns);
}

// Up to kSlabRows rows, with b packed.
template <typename Element>
void multiply_block(const Product& block, const Panels<kTileColumns>& panels, Lookahead& next_a,
                    Lookahead& next_b) {
  thread_local const auto buffer = hwy::AllocateAligned<float>(kSlabDepth * kSlabRows);
  const auto& [a, b, c, m, n, k, adds] = block;
  // Walking down a transposed a touches a new cache line at every step, and those lines share a few
  // cache sets. So it is copied into narrow panels first.
  const Panels<kLanes> strips{buffer.get(), panels.words};
  const bool in_strips = !a.has_dense_rows();
  const bool in_place = a.element_size == sizeof(Element) && k % kPerWord<Element> == 0;
  if (in_strips) pack<Element>(a.t(), k, m, strips);
  const auto words_of = [&](int64_t row) HWY_ATTR {
    if (in_strips) return reinterpret_cast<const std::byte*>(strips.at(0, row));
    if (in_place) return a.at(row, 0);
    float* words = strips.data + row % kTileRows * (kSlabDepth + kLanes);
    copy_row<Element>(a.at<const BFloat16>(row, 0), k, words);
    return reinterpret_cast<const std::byte*>(words);
  };
  Tile tile{.a_step = in_strips ? kLanes : 1,
            .b_step = kTileColumns,
            .depth = panels.words,
            .adds = adds,
            .rounds = c.is_bfloat16()};
  for (int64_t i = 0; i < m; i += kTileRows) {
    const int64_t rows = std::min(kTileRows, m - i);
    for (int64_t r = 0; r < rows; ++r) {
      tile.a[r] = words_of(i + r);
      tile.c[r] = c.at(i + r, 0);
    }
    for (int64_t j = 0; j < n; j += kTileColumns) {
      const int64_t columns = std::min(kTileColumns, n - j);
      for (int64_t r = 0; r < rows; ++r) {
        const std::byte* start = tile.c[r] + j * c.element_size;
        for (int64_t v = 0; v < columns * c.element_size; v += kLine)
          __builtin_prefetch(start + v, 1);
      }
      next_a.advance();
      next_b.advance();
      multiply_tile<Element>(tile, rows, panels.at(0, j), j, columns);
    }
  }
}

// The part of a product that the slab at (p, j) of b takes part in.
template <typename Element>
Product slab_of(const Product& whole, int64_t p, int64_t j) {
  return {whole.a.from(0, p),
          whole.b.from(p, j),
          whole.c.from(0, j),
          whole.m,
          std::min(kSlabColumns, whole.n - j),
          std::min(kSlabDepth * kPerWord<Element>, whole.k - p),
          whole.adds || p > 0};
}

template <typename Element>
void multiply_slab(const Product& slab, const Product& next) {
  thread_local const auto buffer = hwy::AllocateAligned<float>(kSlabDepth * kSlabColumns);
  const auto& [a, b, c, m, n, k, adds] = slab;
  const Panels<kTileColumns> panels{buffer.get(), words_in<Element>(k)};
  pack<Element>(b, k, n, panels);
  Lookahead next_b;
  for (int64_t i = 0; i < m; i += kSlabRows) {
    const int64_t rows = std::min(kSlabRows, m - i);
    const int64_t left = m - i - rows;
    // Any earlier, and the rows in between would push it out of the cache again.
    if (i == std::max<int64_t>((m - 1) / kSlabRows - 2, 0) * kSlabRows)
      next_b = {next.b, next.k, next.n, tiles_in(m - i, n)};
    Lookahead next_a =
        left > 0 ? Lookahead(a.from(i + rows, 0), std::min(kSlabRows, left), k, tiles_in(rows, n))
                 : Lookahead(next.a, std::min(kSlabRows, next.m), next.k, tiles_in(rows, n));
    multiply_block<Element>({a.from(i, 0), b, c.from(i, 0), rows, n, k, adds}, panels, next_a,
                            next_b);
  }
}

template <typename Element>
void multiply_slabs(const Product& product, const Product* next) {
  constexpr int64_t kDepth = kSlabDepth * kPerWord<Element>;
  const auto& [a, b, c, m, n, k, adds] = product;
  for (int64_t i = 0; k == 0 && !adds && i < m; ++i) std::memset(c.at(i, 0), 0, n * c.element_size);
  for (int64_t j = 0; j < n && m > 0; j += kSlabColumns) {
    for (int64_t p = 0; p < k; p += kDepth) {
      const auto following = [&] {
        if (p + kDepth < k) return slab_of<Element>(product, p + kDepth, j);
        if (j + kSlabColumns < n) return slab_of<Element>(product, 0, j + kSlabColumns);
        return next != nullptr ? slab_of<Element>(*next, 0, 0) : Product{};
      };
      multiply_slab<Element>(slab_of<Element>(product, p, j), following());
    }
  }
}

// A bfloat16 result is rounded once. Unless the tiles can do that, its parts are summed aside.
template <typename Element>
void multiply_as(const Product& product, const Product* next) {
  const auto& [a, b, c, m, n, k, adds] = product;
  if (!c.is_bfloat16() || (!adds && n % kLanes == 0 && words_in<Element>(k) <= kSlabDepth))
    return multiply_slabs<Element>(product, next);
  constexpr int64_t kPitch = kSlabColumns + 16;  // Rows then fall into different cache sets.
  thread_local const auto sums = hwy::AllocateAligned<float>(kSummedRows * kPitch);
  const auto part_at = [&](int64_t i, int64_t j) {
    return Product{product.a.from(i, 0),
                   product.b.from(0, j),
                   {sums.get(), kPitch, 1},
                   std::min(kSummedRows, product.m - i),
                   std::min(kSlabColumns, product.n - j),
                   product.k};
  };
  for (int64_t i = 0; i < m; i += kSummedRows) {
    for (int64_t j = 0; j < n; j += kSlabColumns) {
      const Product part = part_at(i, j);
      const bool ends_row = j + kSlabColumns >= n;
      const Product following = part_at(i, ends_row ? j : j + kSlabColumns);
      multiply_slabs<Element>(part, ends_row ? next : &following);
      for (int64_t r = 0; r < part.m; ++r) {
        auto* row = c.at<BFloat16>(i + r, j);
        for (int64_t v = 0; v < part.n; v += kLanes) {
          const Vector sum = load_first(sums.get() + r * kPitch + v, part.n - v);
          store_first(adds ? hn::Add(sum, load_first(row + v, part.n - v)) : sum, row + v,
                      part.n - v);
        }
      }
    }
  }
}

}  // namespace

void multiply(const Product& product, const Product* next) {
  if constexpr (kMultipliesPairs) {
    if (product.a.is_bfloat16() && product.b.is_bfloat16())
      return multiply_as<BFloat16>(product, next);
  }
  multiply_as<float>(product, next);
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(multiply);
void multiply(const Product& product, const Product* next) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, next);
}

}  // namespace switchyard::kernels::simd
#endif
