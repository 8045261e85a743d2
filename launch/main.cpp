#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "launch/environment.h"
#include "launch/program.h"

// Open MPI may link UCX, which spends 0.4 s before main() on hooks that only RDMA needs. UCX calls
// a function of this name to read their settings. This one comes first in the search, and turns
// them off in a process that no launcher has started. No static object has been constructed yet.
extern "C" [[gnu::visibility("default")]] void ucs_init_ucm_opts() {
  constexpr const char* kSwitch = "UCX_MEM_EVENTS";
  constexpr std::array kKeepHooks{kSwitch, "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "RANK",
                                  "SLURM_PROCID"};
  const bool turns_off = std::ranges::none_of(kKeepHooks, std::getenv);
  if (turns_off) setenv(kSwitch, "no", 1);
  reinterpret_cast<void (*)()>(dlsym(RTLD_NEXT, "ucs_init_ucm_opts"))();
  if (turns_off) unsetenv(kSwitch);
}

int main(int argc, char** argv) {
  using namespace switchyard::launch;
  return finish_process(run_program(argc, argv));
}
