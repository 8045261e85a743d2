// A blocked matrix product after Goto and van de Geijn: a slab of b is packed to stay in L2, and
// a few rows of a stay in L1 while they meet every panel of that slab.
#include <algorithm>
#include <cstring>

#include "kernels/simd.h"
#include "kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_gemm.cpp"
#include <hwy/foreach_target.h>

#include <hwy/aligned_allocator.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace switchyard::kernels::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;

constexpr int64_t kLanes = hn::MaxLanes(Tag());
// 6 rows by 2 vectors: 12 sums, 2 operands and a broadcast fit AVX2's 16 registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileColumns = 2 * kLanes;
constexpr int64_t kSlabDepth = 256;
constexpr int64_t kSlabColumns = 256;
constexpr int64_t kSlabRows = 16 * kTileRows;

template <int64_t Rows>
HWY_NOINLINE void multiply_tile(Matrix a, const float* HWY_RESTRICT panel, int64_t depth,
                                float* HWY_RESTRICT c, int64_t c_stride, int64_t columns,
                                bool accumulate) {
  const Tag tag;
  Vector left[Rows];
  Vector right[Rows];
#pragma GCC unroll 6
  for (int64_t i = 0; i < Rows; ++i) {
    left[i] = right[i] = hn::Zero(tag);
    __builtin_prefetch(c + i * c_stride, 1);
  }
#pragma GCC unroll 4
  for (int64_t p = 0; p < depth; ++p, a.data += a.column_stride, panel += kTileColumns) {
    const Vector b_left = hn::Load(tag, panel);
    const Vector b_right = hn::Load(tag, panel + kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < Rows; ++i) {
      const Vector factor = hn::Set(tag, a.data[i * a.row_stride]);
      left[i] = hn::MulAdd(factor, b_left, left[i]);
      right[i] = hn::MulAdd(factor, b_right, right[i]);
    }
  }
  const auto store = [&](Vector sum, float* to, int64_t count) HWY_ATTR {
    if (count >= kLanes) {
      hn::StoreU(accumulate ? hn::Add(sum, hn::LoadU(tag, to)) : sum, tag, to);
    } else if (count > 0) {
      hn::StoreN(accumulate ? hn::Add(sum, hn::LoadN(tag, to, count)) : sum, tag, to, count);
    }
  };
#pragma GCC unroll 6
  for (int64_t i = 0; i < Rows; ++i) {
    store(left[i], c + i * c_stride, columns);
    store(right[i], c + i * c_stride + kLanes, columns - kLanes);
  }
}

// Four columns of b, each contiguous in memory, become four lanes of four panel rows.
HWY_INLINE void transpose_4x4(const float* from, int64_t stride, float* to) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < 16; ++i) to[i / 4 * kTileColumns + i % 4] = from[i % 4 * stride + i / 4];
#else
  const hn::FixedTag<float, 4> tag;
  const auto v0 = hn::LoadU(tag, from);
  const auto v1 = hn::LoadU(tag, from + stride);
  const auto v2 = hn::LoadU(tag, from + 2 * stride);
  const auto v3 = hn::LoadU(tag, from + 3 * stride);
  const auto low01 = hn::InterleaveLower(tag, v0, v1);
  const auto low23 = hn::InterleaveLower(tag, v2, v3);
  const auto high01 = hn::InterleaveUpper(tag, v0, v1);
  const auto high23 = hn::InterleaveUpper(tag, v2, v3);
  hn::Store(hn::ConcatLowerLower(tag, low23, low01), tag, to);
  hn::Store(hn::ConcatUpperUpper(tag, low23, low01), tag, to + kTileColumns);
  hn::Store(hn::ConcatLowerLower(tag, high23, high01), tag, to + 2 * kTileColumns);
  hn::Store(hn::ConcatUpperUpper(tag, high23, high01), tag, to + 3 * kTileColumns);
#endif
}

// Lays b[depth, columns] out as panels of [depth, kTileColumns], the last padded with zeros.
void pack_panels(Matrix b, int64_t depth, int64_t columns, float* HWY_RESTRICT panels) {
  const int64_t whole = columns / kTileColumns * kTileColumns;
  int64_t packed_depth = 0;
  if (b.column_stride == 1) {
    packed_depth = depth;
    for (int64_t p = 0; p < depth; ++p) {
      for (int64_t j = 0; j < whole; j += kTileColumns) {
        std::memcpy(panels + j * depth + p * kTileColumns, b.from(p, j).data, 4 * kTileColumns);
      }
    }
  } else if (b.row_stride == 1 && kTileColumns % 4 == 0) {
    packed_depth = depth / 4 * 4;
    for (int64_t j = 0; j < whole; j += 4) {
      float* to = panels + j / kTileColumns * kTileColumns * depth + j % kTileColumns;
      for (int64_t p = 0; p < packed_depth; p += 4) {
        transpose_4x4(b.from(p, j).data, b.column_stride, to + p * kTileColumns);
      }
    }
  }
  for (int64_t j = 0; j < columns; j += kTileColumns) {
    for (int64_t p = j < whole ? packed_depth : 0; p < depth; ++p) {
      float* to = panels + j * depth + p * kTileColumns;
      for (int64_t i = 0; i < kTileColumns; ++i)
        to[i] = j + i < columns ? *b.from(p, j + i).data : 0;
    }
  }
}

// Walking down a transposed a touches a new cache line at every step, and those lines share a
// few cache sets. So it is copied into strips of [depth, kTileRows] first.
void pack_strips(Matrix a, int64_t rows, int64_t depth, float* HWY_RESTRICT strips) {
  const int64_t whole = a.row_stride == 1 ? rows / kTileRows * kTileRows : 0;
  for (int64_t p = 0; p < depth; ++p) {
    for (int64_t i = 0; i < whole; i += kTileRows) {
      std::memcpy(strips + i * depth + p * kTileRows, a.from(i, p).data, 4 * kTileRows);
    }
    for (int64_t i = whole; i < rows; ++i) {
      strips[(i - i % kTileRows) * depth + p * kTileRows + i % kTileRows] = *a.from(i, p).data;
    }
  }
}

void multiply_slab(Matrix a, int64_t rows, const float* panels, int64_t depth, int64_t columns,
                   float* c, int64_t c_stride, bool accumulate, float* strips) {
  static constexpr decltype(&multiply_tile<1>) kTiles[] = {multiply_tile<1>, multiply_tile<2>,
                                                           multiply_tile<3>, multiply_tile<4>,
                                                           multiply_tile<5>, multiply_tile<6>};
  const bool packed = a.column_stride != 1;
  if (packed) pack_strips(a, rows, depth, strips);
  for (int64_t i = 0; i < rows; i += kTileRows) {
    const Matrix strip = packed ? Matrix{strips + i * depth, 1, kTileRows} : a.from(i, 0);
    const auto tile = kTiles[std::min(kTileRows, rows - i) - 1];
    for (int64_t j = 0; j < columns; j += kTileColumns) {
      tile(strip, panels + j * depth, depth, c + i * c_stride + j, c_stride, columns - j,
           accumulate);
    }
  }
}

}  // namespace

void multiply(const Product& product) {
  const auto& [a, b, c, c_stride, m, n, k] = product;
  thread_local const auto panels = hwy::AllocateAligned<float>(kSlabDepth * kSlabColumns);
  thread_local const auto strips = hwy::AllocateAligned<float>(kSlabDepth * kSlabRows);
  for (int64_t i = 0; k == 0 && i < m; ++i) std::fill_n(c + i * c_stride, n, 0.0F);
  for (int64_t j = 0; j < n; j += kSlabColumns) {
    const int64_t columns = std::min(kSlabColumns, n - j);
    for (int64_t p = 0; p < k; p += kSlabDepth) {
      const int64_t depth = std::min(kSlabDepth, k - p);
      pack_panels(b.from(p, j), depth, columns, panels.get());
      for (int64_t i = 0; i < m; i += kSlabRows) {
        multiply_slab(a.from(i, p), std::min(kSlabRows, m - i), panels.get(), depth, columns,
                      c + i * c_stride + j, c_stride, p > 0, strips.get());
      }
    }
  }
}

}  // namespace switchyard::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace switchyard::kernels::simd {

HWY_EXPORT(multiply);
void multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(multiply)(product); }

}  // namespace switchyard::kernels::simd
#endif
