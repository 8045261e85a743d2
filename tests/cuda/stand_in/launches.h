// Kernels, and the limits that an H100 puts on a launch.
#pragma once

#include <cuda_runtime_api.h>

#include <map>

#include "tests/cuda/stand_in/stand_in.h"

namespace switchyard::stand_in {

struct Kernel {
  std::string name;
  int64_t max_shared_bytes = 48 << 10;  // Of dynamic shared memory, unless it is allowed more.
  // These two are known only for kernels that come from a cubin, and not for LibTorch's own.
  int64_t max_threads = 1024;
  std::map<size_t, size_t> parameter_sizes;  // By position.
};

struct Geometry {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  dim3 cluster;
};

void allow_shared_bytes(Kernel& kernel, int64_t bytes);
int blocks_per_multiprocessor(int threads, size_t shared_bytes);  // As if registers were free.
void launch(const Kernel& kernel, const Geometry& geometry, void** arguments, cudaStream_t stream,
            int gpu);

}  // namespace switchyard::stand_in
