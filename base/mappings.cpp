#include "base/mappings.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

namespace switchyard {
namespace {

struct Mappings {
  std::mutex mutex;
  std::map<void*, size_t> sizes;
};

// Never destroyed, since a static object may hold a file.
Mappings& mappings() {
  static auto* const instance = new Mappings;
  return *instance;
}

}  // namespace

std::string_view map_file(int descriptor, size_t size) {
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return {};
  const std::scoped_lock lock(mappings().mutex);
  mappings().sizes[data] = size;
  return {static_cast<const char*>(data), size};
}

void unmap_file(std::string_view bytes) {
  void* data = const_cast<char*>(bytes.data());
  const std::scoped_lock lock(mappings().mutex);
  mappings().sizes.erase(data);
  munmap(data, bytes.size());
}

void release_mapped_pages() {
  const std::scoped_lock lock(mappings().mutex);
  for (const auto& [data, size] : mappings().sizes) madvise(data, size, MADV_DONTNEED);
}

}  // namespace switchyard
