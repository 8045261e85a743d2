// Builds generated source with the host's C++ compiler, through a cache on disk.
//
//   SWITCHYARD_CXX    the compiler; by default the one that built this library, else `c++`
//   SWITCHYARD_CACHE  kernels go into its kernels/; by default ~/.cache/switchyard
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

namespace switchyard::compile {

class HostCompilerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class KernelLibrary {
 public:
  explicit KernelLibrary(const std::string& source);

  void* find(const std::string& name) const;

 private:
  std::shared_ptr<void> handle_;
};

}  // namespace switchyard::compile
