#pragma once

#include <memory>

#include "compile/executable.h"
#include "compile/partition.h"

namespace switchyard::compile {

// One trace of a region, compiled. To autograd, a call of it is a single node.
class Program : public std::enable_shared_from_this<Program> {
 public:
  // Inputs from `num_arguments` on are parameters. With `fuse`, may throw HostCompilerError.
  Program(JointGraph joint, size_t num_arguments, Bindings hints, bool fuse);

  Tensors call(const Tensors& inputs, std::vector<int64_t> symbols) const;

  int64_t num_kernels() const { return forward_->num_kernels() + backward_->num_kernels(); }
  std::string describe() const;  // Both graphs and the generated source.

 private:
  struct Call;
  struct Function;

  Tensors run_forward(at::TensorList inputs, Call& call, Tensors& saved) const;
  Tensors run_backward(const Call& call, Tensors saved, const Tensors& tangents) const;

  JointGraph signature_;  // Without its nodes.
  std::vector<size_t> used_inputs_;
  std::vector<ValueId> saved_activations_;
  std::vector<ValueId> saved_parameters_;
  std::vector<ValueId> visible_;  // A value once for each input, output or saved tensor that it is.
  std::string source_;
  std::optional<Executable> forward_;
  std::optional<Executable> backward_;
};

}  // namespace switchyard::compile
