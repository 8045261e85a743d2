// Activation checkpointing: run code without keeping what its backward needs, and run it again
// when the backward gets there.
#pragma once

#include <ATen/ATen.h>

#include <any>
#include <functional>
#include <vector>

#include "compile/trace/intercept.h"
#include "nn/listener.h"

namespace switchyard::compile {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// What a checkpoint keeps besides its inputs.
enum class Keep : uint8_t {
  kNothing,
  kCostly,  // The results of matmuls, attention, top-k, and operators with effects: collectives.
};

// `function` is kept until the backward, so what it refers to must live as long. The second run
// gets the first one's random draws, its modules' attributes, its compiled graphs, and whatever it
// passed through pin() or remember(). It runs no hooks, and its writes to tensors are undone. It
// throws if anything else that the backward depends on has changed. It starts when a gradient
// reaches an output and runs to the end, so any collectives in it come at the same point on every
// rank. compile/tail.h has a checkpoint that stops early.
Tensors checkpoint(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                   Keep keep = Keep::kNothing);

// The identity, except that a recomputation gets back the tensor of its forward. For decisions,
// such as routing, that a last-bit difference could flip. It is an operator, so it works inside
// regions. It has no derivative.
Tensor pin(const Tensor& decision);

namespace detail {
std::any remember(c10::function_ref<std::any()> decide);
// The checkpoint around the call will recompute even if it has dropped no tensor. Other ranks may
// have dropped some, and then need this one for their exchanges.
void always_recompute();
}  // namespace detail

// The same for a value on the host: a recomputation does not call `decide`, but gets its result.
template <typename Decide>
auto remember(const Decide& decide) {
  return std::any_cast<decltype(decide())>(detail::remember([&] { return std::any(decide()); }));
}

// The same for tensors with gradients: a checkpoint around the call keeps the results, and its
// recomputation skips `function`. Checkpoints within `function` therefore act by themselves, each
// when the backward reaches it, where otherwise they would all be recomputed at once.
Tensors run_once(c10::function_ref<Tensors()> function);

// Code in its scope is no part of the checkpoint around it.
class OutsideCheckpoint {
 public:
  OutsideCheckpoint();
  OutsideCheckpoint(const OutsideCheckpoint&) = delete;
  OutsideCheckpoint& operator=(const OutsideCheckpoint&) = delete;
  ~OutsideCheckpoint();

 private:
  class Pass* outer_;
  nn::ScopedListener no_listener_{nullptr};
  Interception nothing_kept_{nullptr};
};

}  // namespace switchyard::compile
