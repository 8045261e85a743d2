#include "base/memory_limit.h"

#include <unistd.h>

#include <fstream>

#include "base/files.h"

namespace switchyard {

int64_t memory_limit() {
  int64_t least = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_version_2 = line.starts_with("0::");
    if (!is_version_2 && line.find(":memory:") == std::string::npos) continue;
    const fs::path root = is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    // Any group above this process's may set one. Without a limit, the file holds no number.
    for (fs::path group = fs::path(line.substr(line.rfind(':') + 1)).relative_path();;
         group = group.parent_path()) {
      std::ifstream file(root / group / (is_version_2 ? "memory.max" : "memory.limit_in_bytes"));
      if (int64_t bytes = 0; file >> bytes) least = std::min(least, bytes);
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace switchyard
