#include "base/shared_library.h"

#include <dlfcn.h>
#include <fcntl.h>

namespace switchyard {

void* open_shared_library(const fs::path& path) {
  // The loader expands $LIB, $ORIGIN and $PLATFORM, and has no way to quote them. It also knows a
  // library by the name that it was loaded under, so the descriptor must never be closed and
  // reused.
  fs::path name = path;
  if (const fs::path folder = path.parent_path(); folder.native().find('$') != std::string::npos) {
    const int descriptor = open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0)
      name = "/proc/self/fd" / fs::path(std::to_string(descriptor)) / path.filename();
  }
  return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace switchyard
