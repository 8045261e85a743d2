// Records the operators that ordinary LibTorch code calls, and then those that autograd calls to
// differentiate it. No data is read, so tracing costs no activation memory and has no effects.
#pragma once

#include <c10/core/AutogradState.h>

#include <functional>
#include <unordered_map>

#include "compile/traced_tensor.h"

namespace switchyard::compile {

// One trace. While it lives, every operator on this thread is recorded instead of run.
class Tracer {
 public:
  explicit Tracer(std::shared_ptr<ShapeEnv> env);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  static Tracer* current();

  // A contiguous stand-in for `real`, which may be undefined.
  Tensor add_input(const Tensor& real, Sizes sizes, bool requires_grad);
  // An input that the code reaches by itself, as a torch::nn::Module does its parameters.
  void add_captured_input(const Tensor& real);
  // Traces the backward of `outputs` and hands over the graph.
  JointGraph finish(Tensors outputs);

  void record(const c10::OperatorHandle& op, torch::jit::Stack& stack);

 private:
  Tensor wrap(std::shared_ptr<TracedStorage> storage, Layout layout) const;
  Tensor new_tensor(Value value);
  const TracedTensor& stand_in(const Tensor& tensor) const;
  View view_of(const Tensor& tensor) const;
  Argument to_argument(const c10::IValue& value) const;

  Tensors record_view(const Node& node, const Tensor& base) const;
  void record_write(Node node, const Tensor& target);
  torch::jit::Stack record_call(Node node);
  std::vector<Sizes> symbolic_result_sizes(const Node& node) const;
  torch::jit::Stack run_on_symbols(const Node& node) const;
  torch::jit::Stack run_example(const Node& node, at::Device device) const;
  at::Device result_device(const Node& node) const;

  std::shared_ptr<ShapeEnv> env_;
  c10::AutogradState outer_state_ = c10::AutogradState::get_tls_state();
  JointGraph joint_;
  Tensors inputs_;
  std::unordered_map<const c10::TensorImpl*, Tensor> captured_;
  // Factories such as zeros() take no tensor, so only a thread-wide key can catch them.
  c10::impl::IncludeDispatchKeyGuard catch_factories_{kTraceKey};
};

}  // namespace switchyard::compile
