#include "launch/environment.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "base/process.h"
#include "base/storage/places.h"
#include "parallel/bootstrap/placement.h"

namespace switchyard::launch {
namespace {

// Open MPI does not start without HOME, and the compiler trusts a TMPDIR that is full.
void name_usable_folders() {
  setenv("HOME", home_folder().c_str(), 1);
  if (const auto folder = temporary_folder()) setenv("TMPDIR", folder->c_str(), 1);
}

// In bfloat16, LibTorch and oneDNN each keep a matmul for the last 1,024 shapes, and every count of
// routed tokens is a new shape. Both read their variable at the first matmul.
void limit_matmul_caches() {
  constexpr const char* kEntries = "32";
  setenv("LRU_CACHE_CAPACITY", kEntries, 0);
  if (!environment("DNNL_PRIMITIVE_CACHE_CAPACITY"))  // The older name, which the newer overrides.
    setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", kEntries, 0);
}

// As LLVM's OpenMP starts, it notes its presence in a mapped file in /dev/shm. It dies of SIGBUS if
// that is full, and a process that is killed leaves the file behind. It has no switch for this, but
// does without the note if it can open no file.
void start_openmp() {
  // This query starts the runtime, and leaves reading the processor's topology for later.
  auto* const start = reinterpret_cast<size_t (*)()>(dlsym(RTLD_DEFAULT, "kmp_get_stacksize_s"));
  rlimit usual{};
  if (start == nullptr || getrlimit(RLIMIT_NOFILE, &usual) != 0) return;
  const rlimit none{0, usual.rlim_max};
  if (!has_room("/dev/shm")) setrlimit(RLIMIT_NOFILE, &none);
  start();
  setrlimit(RLIMIT_NOFILE, &usual);
  unlink(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid()).c_str());
}

}  // namespace

void prepare_process() {
  allow_most_open_files();
  std::signal(SIGXFSZ, SIG_IGN);  // A write beyond `ulimit -f` then fails like any other.
  name_usable_folders();
  limit_matmul_caches();
  parallel::forget_torchruns_thread_count();  // OpenMP reads it as it starts.
  start_openmp();
}

int finish_process(int status) {
  // The leak checker and NVIDIA's profilers report during a normal exit.
  if (C10_ASAN_ENABLED || c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return status;
  static_cast<void>(std::fflush(nullptr));  // A command that succeeded has checked its own flush.
  std::_Exit(status);
}

}  // namespace switchyard::launch
