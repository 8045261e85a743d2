// The loss head: functions of the logits x transpose(w), which exist for one chunk of tokens at a
// time.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

struct HeadOptions {
  int64_t ignored;       // The label of a token that is not scored.
  int64_t first_id = 0;  // That of w's first row. Other ranks may hold the rest of the vocabulary,
  Tensor log_sums_T;     // and then this is head_log_sums() over all of it,
  int64_t parts = 1;     // and the loss is the sum of this many ranks' results.
  int64_t chunk = 0;     // In tokens; 0 chooses.
  double cap = 0;        // See soft_capped().
};

// cap tanh(logits / cap), as in Gemma 2 (arXiv:2408.00118). A cap of 0 is none.
inline Tensor soft_capped(const Tensor& logits, double cap) {
  return cap == 0 ? logits : (logits / cap).tanh() * cap;
}

// How many tokens' logits exist at once, for a head of so many rows.
int64_t head_chunk(int64_t rows, bool is_on_cpu);

// The float32 sum of the scored tokens' cross-entropies. `labels_T` is int64. Each chunk's
// gradients are taken while its logits exist, so nothing is computed twice.
Tensor head_loss(const Tensor& x_TD, const Tensor& w_VD, const Tensor& labels_T,
                 const HeadOptions& options);

// The log of each token's softmax denominator, in float32. It has no derivative.
Tensor head_log_sums(const Tensor& x_TD, const Tensor& w_VD, double cap = 0);

// Both are float32, and over the rows of w alone.
struct LogProbs {
  Tensor log_probs_T;  // Of each token's id.
  Tensor log_sums_T;   // The logsumexp of its logits.
};

// For a loss that weighs each token differently. The backward takes a weight for each token of
// either result, and forms the logits again. Every id must be a row of w. The rest are as above.
LogProbs head_log_probs(const Tensor& x_TD, const Tensor& w_VD, const Tensor& ids_T,
                        int64_t chunk = 0, double cap = 0);

namespace reference {
Tensor head_loss(const Tensor& x_TD, const Tensor& w_VD, const Tensor& labels_T, int64_t ignored,
                 double cap = 0);
LogProbs head_log_probs(const Tensor& x_TD, const Tensor& w_VD, const Tensor& ids_T,
                        double cap = 0);
}  // namespace reference

}  // namespace switchyard::kernels
