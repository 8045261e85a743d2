// What attention's CPU and GPU halves share.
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

// Positions lie outside heads in memory, as they do in the layers around.
Tensor empty_heads(X like_BHSd);
// LibTorch's kernels want each head's channels side by side, and on a GPU aligned.
Tensor packed(X x);

bool has_gpu_kernel(X q);
Attended attend_on_gpu(X q, X k, X v, const Documents& documents);
Gradients differentiate_on_gpu(X grad, X q, X k, X v, X y, X log_sum, const Documents& documents);

}  // namespace switchyard::kernels::attention
