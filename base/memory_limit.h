#pragma once

#include <cstdint>

namespace switchyard {

// This machine's memory in bytes, or less if a container or a scheduler says so through a cgroup.
int64_t memory_limit();

}  // namespace switchyard
