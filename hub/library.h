#pragma once

#include <string>
#include <vector>

namespace switchyard::hub {

// A shared library that only a download needs. So the build does not, and a process that downloads
// nothing does not wait for it to load.
class Library {
 public:
  // Loads the file that the environment's `variable` names, or else the first of `names` that
  // loads. Rejects a machine without any. The library is never unloaded.
  Library(const char* variable, std::vector<std::string> names);

  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  const char* variable_;
  void* handle_ = nullptr;
};

}  // namespace switchyard::hub
