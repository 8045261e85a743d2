#pragma once

#include "compile/passes/partition.h"
#include "compile/runtime/executable.h"
#include "compile/trace/guards.h"

namespace switchyard::compile {

// One trace of a region, compiled. To autograd, a call of it is a single node.
class Program : public std::enable_shared_from_this<Program> {
 public:
  // With `fuse`, may throw BuildError. Its graphs and source are appended to `log`, if there
  // is one. `region` is its name in a profile.
  Program(const Trace& trace, size_t num_arguments, const Recompute& recompute, bool fuse,
          std::string* log, const std::string& region = "", Saving saving = Saving::kLikeEager);

  // How much of the forward graph a call runs.
  enum class Extent : uint8_t {
    kWhole,
    kSaved,  // What the saved tensors, writes and effects need. Outputs may be uninitialised.
  };
  // Also repeats what the code wrote to its inputs.
  Tensors call(const CallInputs& inputs, const Symbols& symbols,
               Extent extent = Extent::kWhole) const;

  const Executable& forward() const { return *forward_; }
  const Executable& backward() const { return *backward_; }

 private:
  struct Call;
  struct Function;

  void find_lasting(const Graph& forward, std::vector<ValueId> saved);
  Tensors run_forward(at::TensorList inputs, Call& call, Tensors& saved) const;
  Tensors run_backward(const Call& call, Tensors saved, const Tensors& tangents) const;
  void find_deliveries(size_t num_arguments);
  void claim_gradient_homes(const Call& call, Invocation& run) const;
  Tensor hand_out(const View& view, const Invocation& run) const;
  void repeat_writes(const CallInputs& inputs, const Tensors& outputs) const;

  JointGraph joint_;  // Without its nodes.
  std::vector<at::DimVector> orders_;
  bool has_hooks_;
  std::vector<size_t> used_inputs_;
  std::vector<ValueId> overwritten_;
  std::vector<ValueId> saved_activations_;
  std::vector<ValueId> saved_parameters_;
  std::vector<ValueId> forward_results_;    // The outputs, and what is saved.
  std::vector<ValueId> recomputed_from_;    // The inputs that matter other than through pin().
  std::vector<OutputSet> gates_;            // What the backward's further symbols stand for.
  std::vector<OutputSet> gradient_serves_;  // Per input, as Node::serves.
  // Parameters whose gradients the backward can put straight into their nn::GradientHome.
  struct Delivered {
    size_t place;  // Among used_inputs_.
    ValueId gradient;
    bool can_add;
  };
  std::vector<Delivered> delivered_;
  // The part of the forward that Extent::kSaved runs.
  struct {
    std::vector<ValueId> results;  // What is saved, and the new contents of inputs.
    std::vector<ValueId> inputs;   // Those of recomputed_from_ that they depend on.
    std::vector<bool> steps;
  } lasting_;
  std::optional<Executable> forward_;
  std::optional<Executable> backward_;
};

// `tensor`, copied if it is not dense with its dimensions in this order.
Tensor lay_out(const Tensor& tensor, at::IntArrayRef order);

}  // namespace switchyard::compile
