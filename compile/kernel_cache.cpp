#include "compile/kernel_cache.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/process.h"

namespace switchyard::compile {
namespace {

std::vector<std::string> compiler_command() {
  const std::string fallback = fs::exists(SWITCHYARD_HOST_CXX) ? SWITCHYARD_HOST_CXX : "c++";
  // Loops vectorise only if they need not set errno or keep traps in order. Contraction is off
  // so that a kernel rounds as the operators that it replaces do.
  return {environment("SWITCHYARD_CXX").value_or(fallback),
          "-std=c++17",
          "-O2",
          "-ftree-vectorize",
          "-march=native",
          "-fopenmp-simd",
          "-fno-math-errno",
          "-fno-trapping-math",
          "-ffp-contract=off",
          "-fPIC",
          "-shared",
          "-pipe"};
}

// What -march=native depends on. Nodes of different kinds may share one home folder.
std::string processor() {
  std::ifstream info("/proc/cpuinfo");
  std::string identity;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* key : {"model", "flags", "Features", "CPU part"}) {
      if (line.starts_with(key)) identity += line;
    }
  }
  return identity;
}

std::string toolchain(const std::vector<std::string>& command) {
  static std::mutex mutex;
  static std::map<std::string, std::string> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(command[0])) {
    const ProcessResult version = run_process({command[0], "--version"});
    if (version.status != 0) {
      throw HostCompilerError(fmt::format("no C++ compiler at {}; set SWITCHYARD_CXX", command[0]));
    }
    known[command[0]] = fmt::format("{}{}{}", version.output, fmt::join(command, " "), processor());
  }
  return known[command[0]];
}

// What it holds is loaded as code, so nobody else may be able to write there.
fs::path cache_folder() {
  const fs::path home = environment("HOME").value_or(fs::temp_directory_path());
  const fs::path caches = environment("XDG_CACHE_HOME").value_or(home / ".cache");
  const fs::path root = environment("SWITCHYARD_CACHE").value_or(caches / "switchyard");
  fs::path folder = fs::absolute(root / "kernels");
  fs::create_directories(root);
  mkdir(folder.c_str(), 0700);
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0 || status.st_uid != geteuid() ||
      (status.st_mode & 022) != 0) {
    throw HostCompilerError(fmt::format(
        "{} is not a folder that only you can write to; set SWITCHYARD_CACHE", folder.string()));
  }
  return folder;
}

// Loading a truncated library can crash, so each ends in a checksum, which the loader ignores.
std::string checksum(std::string_view bytes) { return fmt::format("{:016x}", hash_bytes(bytes)); }

bool is_intact(const fs::path& library) {
  if (!fs::exists(library)) return false;
  const MappedFile file(library);
  const std::string_view bytes = file.bytes();
  return bytes.size() > 16 && bytes.ends_with(checksum(bytes.substr(0, bytes.size() - 16)));
}

// Ranks want the same entry at the same time, so one builds it while the others wait. They do not
// wait for ever: the builder may be stopped, and the file system may have no locks.
class BuildTurn {
 public:
  explicit BuildTurn(const fs::path& library)
      : path_(library.string() + ".lock"),
        descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
    constexpr double kPatience = 20;
    for (const log::Stopwatch watch; flock(descriptor_, LOCK_EX | LOCK_NB) != 0 &&
                                     errno == EWOULDBLOCK && watch.seconds() < kPatience;)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  BuildTurn(const BuildTurn&) = delete;
  BuildTurn& operator=(const BuildTurn&) = delete;
  ~BuildTurn() {
    unlink(path_.c_str());
    close(descriptor_);
  }

 private:
  std::string path_;
  int descriptor_;
};

// Several may still build one entry, so each builds its own and publishes it by renaming.
void build(std::vector<std::string> command, const std::string& source, const fs::path& library) {
  std::string scratch = library.string() + ".XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) throw HostCompilerError("cannot create " + scratch);
  write_file(scratch + "/kernels.cpp", source);
  command.insert(command.end(), {scratch + "/kernels.cpp", "-o", scratch + "/kernels.so"});
  const ProcessResult result = run_process(command);
  if (result.status != 0) {
    throw HostCompilerError(fmt::format("{} failed on {}/kernels.cpp: {}", command[0], scratch,
                                        result.output.substr(0, 1000)));
  }
  const std::string bytes(MappedFile(scratch + "/kernels.so").bytes());
  write_file(scratch + "/checked.so", bytes + checksum(bytes));
  fs::rename(scratch + "/checked.so", library);
  fs::remove_all(scratch);
}

}  // namespace

KernelLibrary::KernelLibrary(const std::string& source) {
  try {
    const std::vector<std::string> command = compiler_command();
    const std::string key = toolchain(command) + source;
    const fs::path library =
        cache_folder() / fmt::format("{:016x}{:016x}.so", hash_bytes(key, 1), hash_bytes(key, 2));
    if (!is_intact(library)) {
      const BuildTurn turn(library);
      if (!is_intact(library)) build(command, source, library);
    }
    void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) throw HostCompilerError(dlerror());
    handle_.reset(handle, dlclose);
  } catch (const std::runtime_error& error) {  // A full disk, or a home that cannot be written.
    throw HostCompilerError(error.what());
  }
}

void* KernelLibrary::find(const std::string& name) const {
  void* address = dlsym(handle_.get(), name.c_str());
  if (address == nullptr) throw HostCompilerError("a kernel library lacks " + name);
  return address;
}

}  // namespace switchyard::compile
