#include "data/parquet.h"

#include <dlfcn.h>
#include <fmt/format.h>

namespace switchyard::data {
namespace {

using Open = decltype(&switchyard_open_parquet);

Open load_module() {
  const fs::path path = fs::read_symlink("/proc/self/exe").parent_path() / "switchyard_parquet.so";
  if (!fs::exists(path)) {
    throw std::runtime_error(
        fmt::format("Parquet needs {}, which is built only where Apache Arrow is installed; build "
                    "with Arrow, or convert the file to JSON Lines",
                    path.string()));
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "switchyard_open_parquet") : nullptr;
  if (entry == nullptr) throw std::runtime_error(fmt::format("Parquet needs {}", dlerror()));
  return reinterpret_cast<Open>(entry);
}

}  // namespace

std::unique_ptr<ByteStream> open_parquet(const fs::path& path,
                                         const std::vector<std::string>& columns) {
  static const Open open = load_module();
  return std::unique_ptr<ByteStream>(open(path, columns));
}

}  // namespace switchyard::data
