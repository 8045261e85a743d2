// `switchyard launch`: torchrun's flags, carried out by Open MPI's mpirun.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/options.h"
#include "base/process.h"
#include "launch/commands.h"
#include "parallel/world.h"

namespace switchyard::launch {
namespace {

constexpr const char* kMailbox = "SWITCHYARD_STATUS_FILE";

struct LaunchFlags {
  int64_t nproc_per_node = 1;
  int64_t nnodes = 1;
  int64_t node_rank = 0;
  int64_t max_restarts = 0;
  bool standalone = false;

  Options options() {
    Options options;
    options
        .add("nproc_per_node", nproc_per_node, "Ranks to start. They share this machine's cores.")
        .at_least(1)
        .at_most(1024);
    options.add("nnodes", nnodes, "Machines. For several, use mpirun.").only_default();
    options.add("node_rank", node_rank, "This machine's number.").only_default();
    options.add("max_restarts", max_restarts, "Restarts after a failure.").only_default();
    options.add("standalone", standalone, "Run on this machine alone, as is the default.");
    options.unbuilt({"master_addr", "master_port"});
    return options;
  }
};

}  // namespace

void launch(Arguments arguments, parallel::World& world) {
  LaunchFlags flags;
  size_t command = 0;
  world.together([&] {
    require(world.size() == 1, "launch starts the ranks itself; do not run it under mpirun");
    while (command < arguments.size() && arguments[command].starts_with("--")) {
      const std::string& flag = arguments[command];
      command += flag == "--standalone" || flag.find('=') != std::string::npos ? 1 : 2;
    }
    flags.options().read_flags(arguments.first(std::min(command, arguments.size())));
    require(command < arguments.size() &&
                (arguments[command] == "train" || arguments[command] == "quantize"),
            "launch needs train or quantize after its flags: switchyard launch --nproc-per-node 2 "
            "train JOB.yaml");
  });

  // The mpirun of the library that we link: another installation's would not start our ranks.
  std::vector<std::string> line{fs::exists(SWITCHYARD_MPIRUN) ? SWITCHYARD_MPIRUN : "mpirun"};
  const auto add = [&](std::initializer_list<std::string> words) {
    line.insert(line.end(), words);
  };
  add({"-n", std::to_string(flags.nproc_per_node), "--oversubscribe"});
  add({"--bind-to", "none"});  // Bound to one core, a rank would get one thread.
  const int mailbox = memfd_create("status", MFD_CLOEXEC);
  if (mailbox >= 0) add({"-x", fmt::format("{}=/proc/{}/fd/{}", kMailbox, getpid(), mailbox)});
  if (geteuid() == 0) add({"--allow-run-as-root"});
  add({fs::read_symlink("/proc/self/exe")});
  line.insert(line.end(), arguments.begin() + static_cast<ptrdiff_t>(command), arguments.end());
  const int status = supervise_process(line);
  unsigned char reported = 0;
  const bool failed_together = status == 0 && pread(mailbox, &reported, 1, 0) == 1;
  std::_Exit(failed_together ? reported : status);
}

int leave_status_with_launcher(int status) {
  const auto mailbox = environment(kMailbox);
  const int descriptor = mailbox ? open(mailbox->c_str(), O_WRONLY | O_CLOEXEC) : -1;
  if (descriptor < 0) return status;
  const auto byte = static_cast<unsigned char>(status);
  const bool delivered = write(descriptor, &byte, 1) == 1;
  close(descriptor);
  return delivered ? 0 : status;
}

std::string launch_options() { return LaunchFlags().options().help(); }

}  // namespace switchyard::launch
