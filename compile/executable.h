#pragma once

#include "compile/cpu_codegen.h"
#include "compile/kernel_cache.h"

namespace switchyard::compile {

// A graph as a list of operator calls and generated kernels, each followed by the buffers to free.
class Executable {
 public:
  // Appends its kernels, named after `name`, to `source`. Call link() once that has been built.
  Executable(Graph graph, const std::vector<ValueId>& results, size_t num_symbols,
             const std::string& name, std::string& source);
  void link(const KernelLibrary& library);

  // `buffers` is indexed by value. It comes with the inputs and leaves with the results.
  void run(Tensors& buffers, Bindings symbols) const;
  Tensor look(const View& view, const Tensors& buffers, Bindings symbols) const;

  const Graph& graph() const { return graph_; }
  int64_t num_kernels() const;

 private:
  struct Step {
    int node = -1;  // An operator, or else a kernel.
    std::string kernel_name;
    Kernel kernel;
    KernelFunction function = nullptr;
    std::vector<ValueId> last_uses;
  };

  void call_operator(const Node& node, Tensors& buffers, Bindings symbols) const;
  void call_kernel(const Step& step, Tensors& buffers, Bindings symbols) const;

  Graph graph_;
  std::vector<Step> steps_;
  std::optional<KernelLibrary> library_;
};

}  // namespace switchyard::compile
