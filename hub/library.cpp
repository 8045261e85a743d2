#include "hub/library.h"

#include <dlfcn.h>

#include "base/error.h"
#include "base/process.h"
#include "base/shared_library.h"

namespace switchyard::hub {

Library::Library(const char* variable, std::vector<std::string> names) : variable_(variable) {
  if (const auto chosen = environment(variable)) names = {*chosen};
  for (const std::string& name : names) {
    handle_ = open_shared_library(name);
    if (handle_ != nullptr) return;
  }
  reject(
      "downloading needs {}, which cannot be loaded; install it, name it in {}, or fill the cache "
      "with `hf download`",
      fmt::join(names, " or "), variable);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  require(address != nullptr, "downloading needs a library that has {}; name a newer one in {}",
          name, variable_);
  return address;
}

}  // namespace switchyard::hub
