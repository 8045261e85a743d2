#pragma once

#include <map>

#include "compile/passes/schedule.h"

namespace switchyard::compile {

// One run of a graph.
struct Invocation {
  Tensors buffers;  // By value. It comes with the inputs and leaves with the results.
  Bindings symbols;
  std::span<const nn::Module* const> modules;  // For hooks.

  // Memory that the caller wants a result in, laid out as that value is.
  struct Destination {
    Tensor memory;
    bool adds;
  };
  std::map<ValueId, Destination> destinations;
  // In a backward, the outputs that got no gradient. A step that serves no others yields zeros.
  OutputSet unused_outputs;
  // From Executable::steps_for(). The other steps are skipped, and their results stay undefined.
  const std::vector<bool>* only_steps = nullptr;
};

// Runs a graph's schedule.
class Executable {
 public:
  // Its kernels are named after `name`, and in a profile after `region` too. Pass it to
  // link_together() before running it.
  Executable(Graph graph, const std::vector<ValueId>& results, size_t num_symbols,
             const std::string& name, const std::string& region = "");
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  std::string source() const;
  // Builds the kernels of all as one library per device. Throws BuildError.
  friend void link_together(std::initializer_list<Executable*> executables);

  void run(Invocation& call) const;
  // For each step, whether these values or an operator with effects need it.
  std::vector<bool> steps_for(std::vector<ValueId> values) const;
  Tensor look(const View& view, const Invocation& call) const;

  // What can be done with a result's Destination.
  enum class Delivery : uint8_t { kNothing, kWriting, kAdding };
  Delivery delivery(ValueId result) const;

  // For each step, "kernel" or the name of its operator.
  std::vector<std::string> step_names() const;
  std::string str() const;

 private:
  static Tensor reusable(const Step& step, ValueId result, const Invocation& call);
  torch::jit::Stack arguments_of(const Node& node, const Invocation& call) const;
  bool is_idle(const Step& step, const Invocation& call) const;
  void yield_zeros(const Step& step, Invocation& call) const;
  void call_operator(const Node& node, Invocation& call) const;
  void call_write(const Step& step, Invocation& call) const;
  Tensor memory_for(const Step& step, ValueId result, Invocation& call) const;
  void call_kernel(const Step& step, const Launcher& launch, Invocation& call) const;

  Graph graph_;
  std::vector<Step> steps_;
  std::vector<Launcher> launchers_;  // Per step,
  std::vector<std::string> labels_;  // as are these, for profilers.
};

void link_together(std::initializer_list<Executable*> executables);

}  // namespace switchyard::compile
