// A GPU that computes no floats, and counts what it is asked to do. Integers are computed, and
// top-k chooses at random, so that tokens are routed evenly and every size is realistic.
#pragma once

#include <ATen/ATen.h>

#include <map>

namespace switchyard::bench {

struct Work {
  int64_t launches = 0;
  int64_t bytes = 0;  // Read and written, counting each element once.
};

// By the name of the kernel or the operator.
struct Tally {
  std::map<std::string, Work> memory_bound;
  std::map<std::string, Work> compute_bound;  // Matmuls and attention.
};

// Call it once. The GPU describes itself as an H100.
at::Device install_counting_gpu();

// All that the GPU was given since the last call.
Tally take_tally();

}  // namespace switchyard::bench
