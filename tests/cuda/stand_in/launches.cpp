#include "tests/cuda/stand_in/launches.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/cuda/stand_in/calls.h"
#include "tests/cuda/stand_in/gpus.h"
#include "tests/cuda/stand_in/streams.h"

namespace switchyard::stand_in {
namespace {

Extent extent_of(dim3 sizes) { return {sizes.x, sizes.y, sizes.z}; }

int64_t volume(const Extent& extent) { return extent[0] * extent[1] * extent[2]; }

void check_geometry(const Kernel& kernel, const Geometry& geometry, const cudaDeviceProp& limits) {
  constexpr int64_t kLargestCluster = 8;
  const Extent grid = extent_of(geometry.grid);
  const Extent block = extent_of(geometry.block);
  const Extent cluster = extent_of(geometry.cluster);
  for (size_t axis = 0; axis < 3; ++axis) {
    demand(grid[axis] >= 1 && grid[axis] <= limits.maxGridSize[axis], "its grid is {}", grid);
    demand(block[axis] >= 1 && block[axis] <= limits.maxThreadsDim[axis], "its block is {}", block);
    demand(cluster[axis] >= 1 && grid[axis] % cluster[axis] == 0,
           "its cluster {} does not divide its grid {}", cluster, grid);
  }
  demand(volume(block) <= kernel.max_threads, "its block {} has more than {} threads", block,
         kernel.max_threads);
  demand(volume(cluster) <= kLargestCluster, "its cluster is {}", cluster);
  demand(std::cmp_less_equal(geometry.shared_bytes, kernel.max_shared_bytes),
         "it asks for {} bytes of shared memory, and is allowed {}", geometry.shared_bytes,
         kernel.max_shared_bytes);
}

// A cubin gives no types. But no size or index is as large as an address, and no float64 as small.
// Each pointer counts as a read of the first byte there.
Accesses pointers_among(const Kernel& kernel, void** arguments) {
  constexpr uintptr_t kLowestAddress = uintptr_t{1} << 42;
  constexpr uintptr_t kHighestAddress = uintptr_t{1} << 48;
  Accesses accesses;
  for (const auto& [position, size] : kernel.parameter_sizes) {
    if (size != sizeof(void*)) continue;
    const void* pointer = nullptr;
    std::memcpy(static_cast<void*>(&pointer), arguments[position], size);
    const Bytes first(pointer, 1);
    if (first.first >= kLowestAddress && first.first < kHighestAddress)
      accesses.reads.push_back(first);
  }
  return accesses;
}

}  // namespace

void allow_shared_bytes(Kernel& kernel, int64_t bytes) {
  demand(std::cmp_less_equal(bytes, properties_of(0).sharedMemPerBlockOptin),
         "{} cannot have {} bytes of shared memory", kernel.name, bytes);
  kernel.max_shared_bytes = bytes;
}

int blocks_per_multiprocessor(int threads, size_t shared_bytes) {
  constexpr size_t kReservedBytes = 1024;  // Of each block's shared memory.
  const cudaDeviceProp limits = properties_of(0);
  demand(threads > 0, "a block has no threads");
  return std::min(
      {limits.maxBlocksPerMultiProcessor, limits.maxThreadsPerMultiProcessor / threads,
       static_cast<int>(limits.sharedMemPerMultiprocessor / (shared_bytes + kReservedBytes))});
}

void launch(const Kernel& kernel, const Geometry& geometry, void** arguments, cudaStream_t stream,
            int gpu) {
  try {
    check_geometry(kernel, geometry, properties_of(gpu));
    const Place place = queue_work(stream, gpu, pointers_among(kernel, arguments));
    the<Journal>().launches.push_back({kernel.name, extent_of(geometry.grid),
                                       extent_of(geometry.block),
                                       static_cast<int64_t>(geometry.shared_bytes), place});
  } catch (const Refusal& refusal) {
    throw Refusal(fmt::format("{}: {}", kernel.name, refusal.what()));
  }
}

}  // namespace switchyard::stand_in
