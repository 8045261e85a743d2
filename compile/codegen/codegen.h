// Turns a fused group into source: C++ that the host compiler vectorises, or CUDA C++ for NVRTC.
#pragma once

#include "compile/passes/fusion.h"

namespace switchyard::compile {

struct Kernel {
  std::string name;
  std::string source;
  at::Device device = at::kCPU;
  std::vector<ValueId> reads;  // The buffers, in order: these and then the writes.
  std::vector<ValueId> writes;
  // (write, read): the kernel is still right if the two are one buffer.
  std::vector<std::pair<ValueId, ValueId>> may_share;
  Expr items;  // What threads share out; on a GPU, its blocks. No two write the same memory.
  Expr elements_per_item;
  Expr bytes;  // What it reads and writes, counting each element once.
};

// Only results with `escapes[id]` set are written to memory.
Kernel generate_cpu_kernel(const std::string& name, const Graph& graph, const Group& group,
                           const std::vector<bool>& escapes, size_t num_symbols);
decltype(generate_cpu_kernel) generate_cuda_kernel;

// Runs one on all its items. On a GPU it only queues that.
using Launcher = std::function<void(std::span<void* const> buffers, Bindings symbols)>;

// Builds kernels of one device together. They must outlive the results. Throws BuildError.
std::vector<Launcher> build_cpu_kernels(std::span<const Kernel* const> kernels);
decltype(build_cpu_kernels) build_cuda_kernels;

}  // namespace switchyard::compile
