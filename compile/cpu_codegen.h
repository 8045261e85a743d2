// Turns a fused group into C++ that the host compiler vectorises.
#pragma once

#include "compile/fusion.h"

namespace switchyard::compile {

// Does the work items from `begin` up to `end`. Different items never write the same memory.
using KernelFunction = void (*)(void* const* buffers, const int64_t* symbols, int64_t begin,
                                int64_t end);

struct Kernel {
  std::string name;
  std::string source;
  std::vector<ValueId> reads;  // The buffers, in order: these and then the writes.
  std::vector<ValueId> writes;
  // (write, read): the kernel is still right if the two are one buffer.
  std::vector<std::pair<ValueId, ValueId>> may_share;
  Expr items;
  Expr elements_per_item;
};

// Only results with `escapes[id]` set are written to memory.
Kernel generate_cpu_kernel(const std::string& name, const Graph& graph, const Group& group,
                           const std::vector<bool>& escapes, size_t num_symbols);

// What the kernels call. It includes no header, so a file compiles in a fraction of a second.
std::string_view cpu_prelude();

}  // namespace switchyard::compile
