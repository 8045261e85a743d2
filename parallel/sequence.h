#pragma once

#include "parallel/context_parallel.h"

namespace switchyard::parallel {

// The ranks that work on one sequence. Context parallelism gives each its chunks, and between
// matrices tensor parallelism gives each a run of those. By default, this process has it all.
struct SequenceSplit {
  int64_t size() const { return tensor.size() * context.size(); }

  // This rank's positions of dimension 1, and the inverse.
  Tensor own(const Tensor& x_BS) const {
    return own_chunks(x_BS, context).chunk(tensor.size(), 1)[tensor.rank()];
  }
  Tensor gather(const Tensor& x_Bs) const { return gather_chunks(tensor.gather(x_Bs, 1), context); }

  // For a layer that needs whole sequences, but each head by itself: from this rank's positions of
  // all the heads in dimension 2 to all positions of its own heads, and the inverse.
  Tensor to_heads(const Tensor& x_BsH) const {
    if (tensor.size() == 1) return chunks_to_heads(x_BsH, context);
    const Tensor x_RBsh = tensor.exchange(x_BsH.unflatten(2, {tensor.size(), -1}).movedim(2, 0));
    return chunks_to_heads(x_RBsh.transpose(0, 1).flatten(1, 2), context);
  }
  Tensor from_heads(const Tensor& x_BSh) const {
    Tensor x_Bsh = heads_to_chunks(x_BSh, context);
    if (tensor.size() == 1) return x_Bsh;
    const Tensor x_RBsh = x_Bsh.unflatten(1, {tensor.size(), -1}).transpose(0, 1);
    return tensor.exchange(x_RBsh).movedim(0, 2).flatten(2, 3);
  }
  // The rows of a weight that belong to those heads.
  Tensor own_heads(const Tensor& w_H) const {
    return size() == 1
               ? w_H
               : w_H.unflatten(0, {size(), -1})[tensor.rank() * context.size() + context.rank()];
  }

  // The sum of every rank's tensor. For small ones.
  Tensor sum(const Tensor& x) const {
    return size() == 1 ? x : context.stack(tensor.stack(x).sum(0)).sum(0);
  }

  Axis tensor;
  Axis context;
};

}  // namespace switchyard::parallel
