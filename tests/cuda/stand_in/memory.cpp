#include "tests/cuda/stand_in/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "tests/cuda/stand_in/calls.h"

namespace switchyard::stand_in {
namespace {

constexpr size_t kGap = 4096;  // After each reservation, so that no two allocations touch.

struct Region {
  size_t size;
  int gpu;
};
using Regions = std::map<uintptr_t, Region>;  // By their first address.

struct AddressSpace {
  Regions reserved;
  Regions mapped;
  Regions pinned;
  std::array<size_t, kGpus> used{};
  Answer answer;
};

const Regions::value_type* region_at(const Regions& regions, uintptr_t address) {
  auto found = regions.upper_bound(address);
  if (found == regions.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &*found : nullptr;
}

Region extract(Regions& regions, const void* start) {
  const auto node = regions.extract(reinterpret_cast<uintptr_t>(start));
  demand(!node.empty(), "no allocation starts at {}", start);
  return node.mapped();
}

}  // namespace

void* reserve_addresses(size_t size) {
  void* start =
      mmap(nullptr, size + kGap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  demand(start != MAP_FAILED, "the host has no room for {} more addresses", size);
  the<AddressSpace>().reserved[reinterpret_cast<uintptr_t>(start)] = {.size = size};
  return start;
}

void release_addresses(void* start) {
  munmap(start, extract(the<AddressSpace>().reserved, start).size + kGap);
}

size_t free_capacity(int gpu) { return kMemoryBytes - the<AddressSpace>().used.at(gpu); }

bool take_capacity(int gpu, size_t size) {
  if (size > free_capacity(gpu)) return false;
  the<AddressSpace>().used.at(gpu) += size;
  return true;
}

void return_capacity(int gpu, size_t size) { the<AddressSpace>().used.at(gpu) -= size; }

void map_memory(Bytes range, int gpu) {
  AddressSpace& space = the<AddressSpace>();
  const auto* reservation = region_at(space.reserved, range.first);
  demand(reservation && range.end() <= reservation->first + reservation->second.size,
         "the addresses are not reserved");
  demand(!region_at(space.mapped, range.first), "the addresses are mapped already");
  space.mapped[range.first] = {range.size, gpu};
}

void unmap_memory(Bytes range) {
  for (uintptr_t at = range.first; at < range.end();)
    at += extract(the<AddressSpace>().mapped, std::bit_cast<void*>(at)).size;
}

void* allocate_on_gpu(int gpu, size_t size) {
  if (!take_capacity(gpu, size)) return nullptr;
  void* start = reserve_addresses(size);
  map_memory({start, size}, gpu);
  return start;
}

void free_on_gpu(void* start) {
  const Region region = extract(the<AddressSpace>().mapped, start);
  return_capacity(region.gpu, region.size);
  release_addresses(start);
}

void pin(Bytes range) { the<AddressSpace>().pinned[range.first] = {.size = range.size}; }

void unpin(const void* start) { extract(the<AddressSpace>().pinned, start); }

bool is_pinned(const void* address) {
  return region_at(the<AddressSpace>().pinned, reinterpret_cast<uintptr_t>(address)) != nullptr;
}

std::optional<int> gpu_holding(const void* address) {
  const auto* region = region_at(the<AddressSpace>().mapped, reinterpret_cast<uintptr_t>(address));
  return region ? std::optional(region->second.gpu) : std::nullopt;
}

// An allocation that grows is a run of regions that touch.
void check_allocated(Bytes range, int gpu) {
  for (uintptr_t at = range.first; at < range.end();) {
    const auto* region = region_at(the<AddressSpace>().mapped, at);
    demand(region && region->second.gpu == gpu,
           "{} bytes at {:#x} are not within an allocation of GPU {}", range.size, range.first,
           gpu);
    at = region->first + region->second.size;
  }
}

void read_from_device(std::span<std::byte> destination) {
  std::ranges::fill(destination, std::byte{0});
  if (const Answer& answer = the<AddressSpace>().answer) answer(destination);
}

void answer_reads_with(Answer answer) {
  const std::scoped_lock lock(the<std::mutex>());
  the<AddressSpace>().answer = std::move(answer);
}

}  // namespace switchyard::stand_in
