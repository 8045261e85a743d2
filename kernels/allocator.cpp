#include "kernels/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>

namespace switchyard::kernels {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kSmallestBlock = 16 << 10;  // malloc keeps smaller ones warm by itself.
constexpr size_t kSegment = 256 << 20;

// Best fit over large mapped segments. The ASAN_ macros do nothing in an ordinary build.
class Arena {
 public:
  void* take(size_t bytes) {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= PTRDIFF_MAX, "cannot allocate ", bytes, " bytes");
    const size_t size = (bytes + kPage - 1) / kPage * kPage;
    const std::scoped_lock lock(mutex_);
    auto fit = find_fit(size);
    if (fit == free_.end()) fit = map_segment(size);
    char* start = fit->second;
    free_.erase(fit);
    Block& block = blocks_.at(start);
    if (block.size > size) {
      blocks_[start + size] = {.size = block.size - size, .segment = block.segment, .free = true};
      free_.emplace(block.size - size, start + size);
    }
    block.size = size;
    block.free = false;
    used_bytes_ += size;
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    return start;
  }

  // False if the memory is not ours.
  bool give_back(void* data) {
    const std::scoped_lock lock(mutex_);
    auto block = blocks_.find(static_cast<char*>(data));
    if (block == blocks_.end()) return false;
    used_bytes_ -= block->second.size;
    ASAN_POISON_MEMORY_REGION(data, block->second.size);
    const auto can_merge = [&](auto other) {
      return other->second.free && other->second.segment == block->second.segment;
    };
    if (const auto next = std::next(block); next != blocks_.end() && can_merge(next)) {
      free_.erase({next->second.size, next->first});
      block->second.size += next->second.size;
      blocks_.erase(next);
    }
    if (block != blocks_.begin() && can_merge(std::prev(block))) {
      const auto previous = std::prev(block);
      free_.erase({previous->second.size, previous->first});
      previous->second.size += block->second.size;
      blocks_.erase(std::exchange(block, previous));
    }
    block->second.free = true;
    free_.emplace(block->second.size, block->first);
    return true;
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    unmap_empty_segments();
    for (const auto& [size, start] : free_) madvise(start, size, MADV_DONTNEED);
  }

  size_t used_bytes() {
    const std::scoped_lock lock(mutex_);
    return used_bytes_;
  }

  size_t take_peak_bytes() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(peak_bytes_, used_bytes_);
  }

 private:
  struct Block {
    size_t size;
    char* segment;
    bool free;
  };
  using FreeList = std::set<std::pair<size_t, char*>>;

  // The end of the newest segment may never have been touched, so it gives way to the next larger
  // block. Not to one that was mapped for a huge tensor, which a small one would keep from its
  // place.
  FreeList::iterator find_fit(size_t size) {
    const auto fit = free_.lower_bound({size, nullptr});
    if (fit == free_.end() || fit->second + fit->first != frontier_) return fit;
    const auto next = std::next(fit);
    return next != free_.end() && segments_.at(blocks_.at(next->second).segment) == kSegment ? next
                                                                                             : fit;
  }

  FreeList::iterator map_segment(size_t needed) {
    unmap_empty_segments();  // They were all too small, so ever larger requests would pile them up.
    const size_t size = std::max(needed, kSegment);
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "out of memory: cannot allocate ",
                     needed >> 20, " MiB on top of ", used_bytes_ >> 20, " MiB in use");
    madvise(data, size, MADV_HUGEPAGE);
    ASAN_POISON_MEMORY_REGION(data, size);
    char* start = static_cast<char*>(data);
    blocks_[start] = {.size = size, .segment = start, .free = true};
    segments_[start] = size;
    if (size == kSegment) frontier_ = start + size;
    return free_.emplace(size, start).first;
  }

  void unmap_empty_segments() {
    std::erase_if(segments_, [&](const auto& segment) {
      const auto [start, size] = segment;
      if (free_.erase({size, start}) == 0) return false;
      blocks_.erase(start);
      ASAN_UNPOISON_MEMORY_REGION(start, size);
      munmap(start, size);
      return true;
    });
  }

  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::map<char*, size_t> segments_;
  FreeList free_;
  char* frontier_ = nullptr;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

// Never destroyed: static tensors are freed after every destructor here would have run.
Arena& arena() {
  static auto* const instance = new Arena;
  return *instance;
}

class CachingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < kSmallestBlock ? c10::alloc_cpu(bytes) : arena().take(bytes);
    return {data, data, &deallocate, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  static void deallocate(void* data) {
    const bool may_be_ours = reinterpret_cast<uintptr_t>(data) % kPage == 0;
    if (!may_be_ours || !arena().give_back(data)) c10::free_cpu(data);
  }
};

}  // namespace

c10::Allocator& caching_allocator() {
  static auto* const instance = new CachingAllocator;
  return *instance;
}

void install_caching_allocator() { c10::SetCPUAllocator(&caching_allocator(), /*priority=*/1); }
void release_cached_memory() { arena().release(); }
size_t allocated_bytes() { return arena().used_bytes(); }
size_t take_peak_bytes() { return arena().take_peak_bytes(); }

}  // namespace switchyard::kernels
