// Each block takes a tile of one choice for each thread. A running sum of the tiles' counts, key by
// key, then says where each tile's pairs go. It needs no atomics, so the order is always the same.
#include "kernels/gpu/on_gpu.h"

namespace switchyard::kernels {
namespace {

constexpr const char* kCountingSortSource = R"cpp(
  INLINE int key_of(i64 choice, i64 first_key, i64 keys) {
    return choice < first_key || choice - first_key > keys ? keys : choice - first_key;
  }

  // `counts` is [keys + 1, tiles]. `back` says how far a pair is from the end of its key's run.
  KERNEL count_keys(int* counts, int* back, const i64* choices, i64 count, i64 first_key, i64 keys) {
    __shared__ int tile[kThreads];
    const i64 pair = thread_index();
    const int key = pair < count ? key_of(choices[pair], first_key, keys) : -1;
    tile[threadIdx.x] = key;
    for (i64 k = threadIdx.x; k <= keys; k += kThreads) counts[k * gridDim.x + blockIdx.x] = 0;
    __syncthreads();
    if (pair >= count) return;
    int all = 0, from_here = 0;
    for (unsigned other = 0; other < kThreads; ++other) {
      all += tile[other] == key;
      from_here += tile[other] == key && other >= threadIdx.x;
    }
    back[pair] = from_here;
    if (from_here == all) counts[i64(key) * gridDim.x + blockIdx.x] = all;
  }

  KERNEL place_pairs(i64* pairs, i64* rows, int* offsets, i64* inverse, const int* ends,
                     const int* back, const i64* choices, i64 count, i64 first_key, i64 keys,
                     i64 width, i64 kept) {
    const i64 pair = thread_index();
    for (i64 k = pair; k < keys; k += thread_count()) offsets[k] = ends[(k + 1) * gridDim.x - 1];
    if (pair >= count) return;
    const i64 key = key_of(choices[pair], first_key, keys);
    const i64 place = ends[key * gridDim.x + blockIdx.x] - back[pair];
    inverse[pair] = place < kept ? place : -1;
    if (place >= kept) return;
    pairs[place] = pair;
    rows[place] = pair / width;
  }
)cpp";

}  // namespace

void on_gpu::sort_choices(const SortedChoices& out, const Tensor& choice_TK, int64_t first_key) {
  static GpuKernel count_keys("count_keys", kCountingSortSource);
  static GpuKernel place_pairs("place_pairs", kCountingSortSource);
  const int64_t count = choice_TK.numel();
  const int64_t keys = out.offsets_E.numel();
  const int64_t tiles = std::max<int64_t>((count + kBlockThreads - 1) / kBlockThreads, 1);
  const Tensor counts = out.offsets_E.new_empty({(keys + 1) * tiles});
  const Tensor back = out.offsets_E.new_empty({count});
  count_keys(choice_TK, tiles, counts, back, choice_TK, count, first_key, keys);
  place_pairs(choice_TK, tiles, out.pairs_R, out.rows_R, out.offsets_E, out.inverse_TK,
              counts.cumsum(0, at::kInt), back, choice_TK, count, first_key, keys,
              choice_TK.size(1), out.pairs_R.numel());
}

}  // namespace switchyard::kernels
