// Device memory is a range of the host's addresses with no pages behind it. So a job of 80 GB costs
// nothing, and host code that follows a device pointer crashes, as it would beside a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "tests/cuda/stand_in/stand_in.h"

namespace switchyard::stand_in {

struct Bytes {
  Bytes(const void* start, size_t count) : first(reinterpret_cast<uintptr_t>(start)), size(count) {}

  uintptr_t end() const { return first + size; }
  bool overlaps(const Bytes& other) const {
    return std::max(first, other.first) < std::min(end(), other.end());
  }

  uintptr_t first;
  size_t size;
};

// The steps of an allocation, which the driver offers one by one.
void* reserve_addresses(size_t size);
void release_addresses(void* start);
bool take_capacity(int gpu, size_t size);  // False if the GPU has too little left.
void return_capacity(int gpu, size_t size);
void map_memory(Bytes range, int gpu);
void unmap_memory(Bytes range);
size_t free_capacity(int gpu);

void* allocate_on_gpu(int gpu, size_t size);  // Null if the GPU has too little left.
void free_on_gpu(void* start);

void pin(Bytes range);
void unpin(const void* start);
bool is_pinned(const void* address);

std::optional<int> gpu_holding(const void* address);
// Refuses a range that is not all within one allocation of that GPU.
void check_allocated(Bytes range, int gpu);

void read_from_device(std::span<std::byte> destination);

}  // namespace switchyard::stand_in
