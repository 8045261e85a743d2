// What matmuls and attention are made of: a tile of sums that stays in registers, and a transpose.
// As Highway requires, the guard lets it be included once for each instruction set.
#if defined(SWITCHYARD_SIMD_TILE) == defined(HWY_TARGET_TOGGLE)
#ifdef SWITCHYARD_SIMD_TILE
#undef SWITCHYARD_SIMD_TILE
#else
#define SWITCHYARD_SIMD_TILE
#endif

#include <cstring>
#include <utility>

#include "kernels/cpu/simd_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {

// The sums, one row of b and a broadcast fill 15 of 16 registers, or 29 of 32.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// c[i][j] = the sum over the words p of a[i][p * a_step] * b[p * b_step + j]. It reads whole
// vectors of b.
struct Tile {
  const std::byte* a[kTileRows];
  std::byte* c[kTileRows];
  int64_t a_step;
  int64_t b_step;
  int64_t depth;
  bool adds;
  bool rounds;  // If so, c is bfloat16, has whole vectors, and is not added to.
};

template <typename Element, int64_t Rows, int64_t Vectors>
HWY_NOINLINE void multiply_tile(const Tile& tile, const float* HWY_RESTRICT b, int64_t first_column,
                                int64_t columns) {
  const Tag tag;
  Vector sums[Rows][Vectors];
  const std::byte* a[Rows];
#pragma GCC unroll 6
  for (int64_t i = 0; i < Rows; ++i) {
    a[i] = tile.a[i];
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) sums[i][v] = hn::Zero(tag);
  }
  const int64_t a_step = tile.a_step * int64_t{sizeof(float)};
  const int64_t b_step = tile.b_step;
#pragma GCC unroll 2
  for (int64_t left = tile.depth, p = 0; left > 0; --left, p += a_step, b += b_step) {
    Vector row[Vectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) row[v] = hn::LoadU(tag, b + v * kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < Rows; ++i) {
      float word = 0;
      std::memcpy(&word, a[i] + p, sizeof word);  // A pair need not be aligned.
      const Vector factor = hn::Set(tag, word);
#pragma GCC unroll 4
      for (int64_t v = 0; v < Vectors; ++v)
        sums[i][v] = multiply_add<Element>(factor, row[v], sums[i][v]);
    }
  }
  const bool adds = tile.adds;
  const int64_t last = columns - (Vectors - 1) * kLanes;
  if (tile.rounds) {
#pragma GCC unroll 6
    for (int64_t i = 0; i < Rows; ++i) {
      BFloat16* c = reinterpret_cast<BFloat16*>(tile.c[i]) + first_column;
#pragma GCC unroll 4
      for (int64_t v = 0; v < Vectors; ++v) store_floats(sums[i][v], c + v * kLanes);
    }
    return;
  }
#pragma GCC unroll 6
  for (int64_t i = 0; i < Rows; ++i) {
    float* c = reinterpret_cast<float*>(tile.c[i]) + first_column;
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v, c += kLanes) {
      const Vector sum = sums[i][v];
      if (v + 1 < Vectors || last == kLanes) {
        hn::StoreU(adds ? hn::Add(sum, hn::LoadU(tag, c)) : sum, tag, c);
      } else {
        store_first(adds ? hn::Add(sum, load_first(c, last)) : sum, c, last);
      }
    }
  }
}

// For up to kTileRows rows and kTileColumns columns.
template <typename Element>
HWY_INLINE void multiply_tile(const Tile& tile, int64_t rows, const float* b, int64_t first_column,
                              int64_t columns) {
  [&]<int64_t... I>(std::integer_sequence<int64_t, I...>) {
    static constexpr decltype(&multiply_tile<Element, 1, 1>) kBySize[] = {
        multiply_tile<Element, 1 + I / kTileVectors, 1 + I % kTileVectors>...};
    kBySize[(rows - 1) * kTileVectors + (columns - 1) / kLanes](tile, b, first_column, columns);
  }(std::make_integer_sequence<int64_t, kTileRows * kTileVectors>());
}

#if HWY_TARGET != HWY_SCALAR
// Four floats from each of the rows `first`, first + 4, and so on.
template <typename D, typename RowAt>
HWY_INLINE hn::Vec<D> load_fours(D tag, const RowAt& row_at, int64_t first, int64_t column) {
  constexpr int64_t kCount = hn::MaxLanes(D());
  if constexpr (kCount <= 4) {
    return hn::LoadU(tag, row_at(first) + column);
  } else {
    const hn::Half<D> half;
    return hn::Combine(tag, load_fours(half, row_at, first + kCount / 2, column),
                       load_fours(half, row_at, first, column));
  }
}
#endif

// Of a square of kLanes rows, each of which `row_at` points to. The loads do the moves between a
// vector's 128-bit blocks, since shuffles across those are slow.
template <typename RowAt>
HWY_INLINE void transpose_square(const RowAt& row_at, float* to, int64_t to_stride) {
#if HWY_TARGET == HWY_SCALAR
  *to = *row_at(0);
  static_cast<void>(to_stride);
#else
  const Tag tag;
#pragma GCC unroll 4
  for (int64_t column = 0; column < kLanes; column += 4) {
    Vector v[4];
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) v[i] = load_fours(tag, row_at, i, column);
#pragma GCC unroll 2
    for (int round = 0; round < 2; ++round) {
      const Vector old[] = {v[0], v[1], v[2], v[3]};
      v[0] = hn::InterleaveLower(tag, old[0], old[2]);
      v[1] = hn::InterleaveUpper(tag, old[0], old[2]);
      v[2] = hn::InterleaveLower(tag, old[1], old[3]);
      v[3] = hn::InterleaveUpper(tag, old[1], old[3]);
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; ++i) hn::StoreU(v[i], tag, to + (column + i) * to_stride);
  }
#endif
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
