#pragma once

#include "base/files.h"

namespace switchyard {

// dlopen, with every symbol bound at once and none made global. A folder's name is taken as it is
// spelt. Returns null on failure, and dlerror() then says why.
void* open_shared_library(const fs::path& path);

}  // namespace switchyard
