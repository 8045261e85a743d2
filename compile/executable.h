#pragma once

#include "compile/kernel_cache.h"
#include "compile/schedule.h"

namespace switchyard::compile {

// One run of a graph.
struct Invocation {
  Tensors buffers;  // By value. It comes with the inputs and leaves with the results.
  Bindings symbols;
  std::span<const nn::Module* const> modules;  // For hooks.
};

// Runs a graph's schedule.
class Executable {
 public:
  // Its kernels are named after `name`. Build source() and call link() before running it.
  Executable(Graph graph, const std::vector<ValueId>& results, size_t num_symbols,
             const std::string& name);
  std::string source() const;
  void link(const KernelLibrary& library);

  void run(Invocation& call) const;
  Tensor look(const View& view, const Invocation& call) const;

  // For each step, "kernel" or the name of its operator.
  std::vector<std::string> step_names() const;
  std::string str() const;

 private:
  static Tensor reusable(const Step& step, ValueId result, const Invocation& call);
  torch::jit::Stack arguments_of(const Node& node, const Invocation& call) const;
  void call_operator(const Node& node, Invocation& call) const;
  void call_write(const Step& step, Invocation& call) const;
  void call_kernel(const Step& step, KernelFunction function, Invocation& call) const;

  Graph graph_;
  std::vector<Step> steps_;
  std::vector<KernelFunction> functions_;  // Per step.
  std::optional<KernelLibrary> library_;
};

// Builds the kernels of all as one library. Throws HostCompilerError.
void link_together(std::initializer_list<Executable*> executables);

}  // namespace switchyard::compile
