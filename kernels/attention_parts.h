// What attention's files share.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels::attention {

using at::Tensor;
using X = const Tensor&;

using Attended = std::tuple<Tensor, Tensor>;  // The result, and the log of each softmax's sum.
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// Its queries are counted among the queries, of which it may have none, and its keys among the
// keys.
struct Document {
  int64_t row;
  int64_t first_query;
  int64_t end_query;
  int64_t first_key;
  int64_t end_key;
};
using Documents = std::vector<Document>;  // In order. Empty if each row is one.

struct Scoring {
  double scale;
  int64_t window;  // 0 if there is none.
};

void check_shapes(X q, X k, X v);

// Positions lie outside heads in memory, as they do in the layers around.
Tensor empty_heads(X like_BHSd, const std::optional<c10::SymInt>& width = {});
Tensor empty_log_sums(X q);
// LibTorch's kernels want each head's channels side by side, and on a GPU aligned.
Tensor packed(X x);
// Which keys each query sees, as [S, N].
Tensor is_seen(X q, X k, int64_t window);

// For any dtype, device and sizes of heads. They form all the scores, in at least float32. `seen`
// broadcasts to [B, H, S, N].
Attended attend_to_seen(X q, X k, X v, X seen, double scale);
Gradients differentiate_seen(X grad, X q, X k, X v, X y, X log_sum, X seen, double scale);

bool has_simd_kernel(X q, X k, X v);
Attended attend_with_simd(X q, X k, X v, const Documents& documents, const Scoring& scoring);
Gradients differentiate_with_simd(X grad, X q, X k, X v, X y, X log_sum, const Documents& documents,
                                  const Scoring& scoring);

// The others take heads of one size.
Attended attend_in_tiles(X q, X k, X v, const Documents& documents, const Scoring& scoring);
Gradients differentiate_in_tiles(X grad, X q, X k, X v, X y, X log_sum, const Documents& documents,
                                 const Scoring& scoring);

bool has_gpu_kernel(X q);
Attended attend_on_gpu(X q, X k, X v, const Documents& documents, const Scoring& scoring);
Gradients differentiate_on_gpu(X grad, X q, X k, X v, X y, X log_sum, const Documents& documents,
                               const Scoring& scoring);

}  // namespace switchyard::kernels::attention
