// Context parallelism. A sequence is cut into twice as many chunks as there are ranks, and rank r
// takes the r-th from the start and the r-th from the end. Its queries then see as many keys as any
// other rank's. Keys and values are gathered, as in Llama 3 (arXiv:2407.21783, section 3.3.2).
#pragma once

#include "kernels/attention.h"
#include "parallel/axis.h"

namespace switchyard::parallel {

// This rank's two chunks of dimension 1, and the inverse: all of it, in order, from every rank's.
Tensor own_chunks(const Tensor& x_BS, const Axis& context);
Tensor gather_chunks(const Tensor& x_Bs, const Axis& context);

// Between this rank's chunks of all the heads, and whole sequences of its run of the heads, as in
// Ulysses (arXiv:2309.14509).
Tensor chunks_to_heads(const Tensor& x_BsH, const Axis& context);
Tensor heads_to_chunks(const Tensor& x_BSh, const Axis& context);

// Causal grouped-query attention, from and to this rank's chunks. Returns [B, s, H, e].
// The options' positions are those of whole sequences.
Tensor causal_attention(const Tensor& q_BsHd, const Tensor& k_BsGd, const Tensor& v_BsGe,
                        const Axis& context, const kernels::AttentionOptions& options = {});

}  // namespace switchyard::parallel
