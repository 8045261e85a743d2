#include "kernels/gpu/on_gpu.h"

namespace switchyard::kernels {
namespace {

constexpr const char* kPermuteSource = R"cpp(
  KERNEL gather_rows(Stored* out, const Stored* x, const i64* index, i64 rows, i64 width,
                     i64 limit) {
    const bool packs = aligned(out, x) && width % kFullPack<Stored> == 0;
    for_packs<Stored>(packs, rows * width, thread_index(), thread_count(), [&](auto size, i64 at) {
      constexpr int W = decltype(size)::value;
      const i64 from = index[at / width];
      if (from < 0 || from >= limit) __trap();
      write<W>(out + at, read<W>(x + from * width + at % width));
    });
  }

  // `order` lists the rows of x by destination. Those of destination t end at ends[t], or if there
  // are no `ends`, each destination has `each` of them, among which a negative one is padding.
  template <bool kAdds, class Out>
  INLINE void sum_by_destination(Out* out, const Stored* x, const i64* order, const int* ends,
                                 i64 each, i64 rows, i64 width, i64 count) {
    const bool packs = aligned(out, x) && width % kFullPack<Stored> == 0;
    for_packs<Stored>(packs, count * width, thread_index(), thread_count(), [&](auto size, i64 at) {
      constexpr int W = decltype(size)::value;
      const i64 t = at / width;
      const i64 first = !ends ? t * each : t == 0 ? 0 : ends[t - 1];
      const i64 end = !ends ? first + each : ends[t];
      if (kAdds && first == end) return;
      float sum[W] = {};
#pragma unroll 4
      for (i64 i = first; i < end; ++i) {
        const i64 row = order[i];
        const auto part =
            u64(row) < u64(rows) ? read<W>(x + row * width + at % width) : Pack<Stored, W>{};
        for (int k = 0; k < W; ++k) sum[k] += load(part.at[k]);
      }
      Pack<Out, W> result = kAdds ? read<W>(out + at) : Pack<Out, W>{};
      for (int k = 0; k < W; ++k) store(result.at[k], load(result.at[k]) + sum[k]);
      write<W>(out + at, result);
    });
  }

  INLINE void check_range(const int* sorted, i64 rows, i64 count) {
    if (sorted && thread_index() == 0 && (sorted[0] < 0 || sorted[rows - 1] >= count)) __trap();
  }

  KERNEL sum_rows(Stored* out, const Stored* x, const int* sorted, const i64* order,
                  const int* ends, i64 each, i64 rows, i64 width, i64 count) {
    check_range(sorted, rows, count);
    sum_by_destination<false>(out, x, order, ends, each, rows, width, count);
  }
  KERNEL sum_rows_as_float(float* out, const Stored* x, const int* sorted, const i64* order,
                           const int* ends, i64 each, i64 rows, i64 width, i64 count) {
    check_range(sorted, rows, count);
    sum_by_destination<false>(out, x, order, ends, each, rows, width, count);
  }
  KERNEL add_rows(float* out, const Stored* x, const int* sorted, const i64* order, const int* ends,
                  i64 each, i64 rows, i64 width, i64 count) {
    check_range(sorted, rows, count);
    sum_by_destination<true>(out, x, order, ends, each, rows, width, count);
  }
)cpp";

}  // namespace

void on_gpu::gather_rows(const Tensor& out_RD, const Tensor& x_TD, const Tensor& index_R) {
  static GpuKernel kernel("gather_rows", kPermuteSource);
  kernel(out_RD, blocks_for_packs(out_RD), out_RD, x_TD, index_R, out_RD.size(0), out_RD.size(1),
         x_TD.size(0));
}

// Each element has one thread, which adds in order: atomic adds would not repeat their bits.
void on_gpu::sum_rows(const Tensor& out_TD, bool adds, const Tensor& x_RD, const Tensor& index_R,
                      const Tensor& inverse_TK) {
  static GpuKernel writing("sum_rows", kPermuteSource);
  static GpuKernel widening("sum_rows_as_float", kPermuteSource);
  static GpuKernel adding("add_rows", kPermuteSource);
  const int64_t count = out_TD.size(0);
  TORCH_CHECK(std::max(count, x_RD.size(0)) <= INT32_MAX, "sum_rows counts rows in 32 bits");
  if (x_RD.numel() == 0) {
    if (!adds) out_TD.zero_();
    return;
  }
  Tensor sorted_R;
  Tensor order = inverse_TK;
  Tensor ends_T;
  if (!inverse_TK.defined()) {
    std::tie(sorted_R, order) = index_R.to(at::kInt).sort(/*stable=*/true, 0, false);
    ends_T = at::searchsorted(sorted_R, at::arange(count, sorted_R.options()), /*out_int32=*/true,
                              /*right=*/true);
  }
  GpuKernel& overwriting = out_TD.dtype() == x_RD.dtype() ? writing : widening;
  (adds ? adding : overwriting)(x_RD, blocks_for_packs(x_RD[0].expand_as(out_TD)), out_TD, x_RD,
                                sorted_R, order, ends_T, order.size(-1), x_RD.size(0), x_RD.size(1),
                                count);
}

}  // namespace switchyard::kernels
