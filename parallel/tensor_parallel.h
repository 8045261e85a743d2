// Tensor parallelism with sequence parallelism (Korthikanti et al., arXiv:2205.05198). Ranks split
// attention by heads, and the embedding and the output head by vocabulary. Everywhere else, experts
// included, each works on its own run of the positions.
#pragma once

#include "kernels/loss.h"
#include "nn/module.h"
#include "parallel/axis.h"

namespace switchyard::parallel {

// Narrows every parameter that is sharded by input or output to this rank's part.
void shard_matrices(nn::Module& model, const Axis& tensor);

// The rows of `table` for `ids`, and zeros where another rank has the row.
Tensor look_up(const nn::Parameter& table, const Tensor& ids, const Axis& tensor);

// This rank's share of the cross-entropy, summed over the labels that are not `ignored`: the shares
// add up to it. Each rank has some rows of the head, and sends one number per token.
Tensor cross_entropy(const Tensor& x_TD, const Tensor& head_VD, int64_t first_id,
                     const Tensor& labels_T, int64_t ignored, double cap, const Axis& tensor);

// Each label's log-probability, which is 0 where it is `ignored`, and each token's log-sum, over
// the whole vocabulary and the same on every rank. Each rank sends two numbers per token.
kernels::LogProbs log_probs(const Tensor& x_TD, const Tensor& head_VD, int64_t first_id,
                            const Tensor& labels_T, int64_t ignored, double cap,
                            const Axis& tensor);

// All `rows` of a matrix from each rank's run of them. Gradients are summed into their owner's.
Tensor gather_matrix(const Tensor& own_rows, int64_t rows, const Axis& tensor);

}  // namespace switchyard::parallel
