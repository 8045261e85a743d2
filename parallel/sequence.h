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

  // The sum of every rank's tensor. For small ones.
  Tensor sum(const Tensor& x) const {
    return size() == 1 ? x : context.stack(tensor.stack(x).sum(0)).sum(0);
  }

  Axis tensor;
  Axis context;
};

}  // namespace switchyard::parallel
