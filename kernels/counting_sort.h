// Sorts tokens' choices by expert, or by rank, in one stable counting sort.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

// T tokens have K choices each, and R of those pairs are kept. All but the offsets are int64.
struct SortedChoices {
  Tensor pairs_R;     // Indices into the flattened [T, K] choices.
  Tensor rows_R;      // The same as indices into the tokens.
  Tensor offsets_E;   // int32: where the pairs of each key end.
  Tensor inverse_TK;  // Each pair's place among the R, or -1.
};

// The keys are the `num_keys` values from `first_key` on. Any other choice sorts after them, and
// only the first `kept` pairs are kept.
SortedChoices sort_choices(const Tensor& choice_TK, int64_t first_key, int64_t num_keys,
                           int64_t kept);

namespace reference {
decltype(kernels::sort_choices) sort_choices;
}  // namespace reference

}  // namespace switchyard::kernels
