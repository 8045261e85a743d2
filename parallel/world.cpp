#include "parallel/world.h"

#include <sched.h>

#include <cmath>

#include "base/error.h"
#include "base/process.h"
#include "parallel/channel.h"
#include "parallel/mpi_backend.h"

namespace switchyard::parallel {
namespace {

using std::chrono::milliseconds;

bool started_by_mpi() { return environment("OMPI_COMM_WORLD_SIZE") || environment("PMIX_RANK"); }

// Ranks that cannot find each other would each run the whole job into the same folder.
void refuse_other_launchers() {
  const auto several = [](const char* name) { return environment(name).value_or("1") != "1"; };
  const bool torchrun = several("WORLD_SIZE") && environment("LOCAL_RANK");
  require(!torchrun && !several("PMI_SIZE") && !several("SLURM_STEP_NUM_TASKS"),
          "this launcher is not supported yet; use Open MPI's mpirun or `switchyard launch`");
}

// On one machine, Open MPI would spend a second probing for networks and then listen on them.
// This only fills in what the user has not chosen.
void prefer_shared_memory() {
  const auto ranks = environment("OMPI_COMM_WORLD_SIZE");
  const bool chosen = environment("OMPI_MCA_pml") || environment("OMPI_MCA_btl");
  if (chosen || !ranks || ranks != environment("OMPI_COMM_WORLD_LOCAL_SIZE")) return;
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "self,sm", 0);
}

// Ranks that a launcher pinned apart keep their cores; ranks that share cores divide them.
int share_of_cores() {
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
  int neighbours = 0;
  MPI_Comm_size(machine, &neighbours);
  cpu_set_t mine{};
  sched_getaffinity(0, sizeof mine, &mine);
  std::vector<cpu_set_t> theirs(neighbours);
  MPI_Allgather(&mine, sizeof mine, MPI_BYTE, theirs.data(), sizeof mine, MPI_BYTE, machine);
  MPI_Comm_free(&machine);
  const auto sharers = std::ranges::count_if(theirs, [&](cpu_set_t other) {
    CPU_AND(&other, &other, &mine);
    return CPU_COUNT(&other) > 0;
  });
  return std::max(1, available_cores() / std::max(1, static_cast<int>(sharers)));
}

}  // namespace

struct World::Links {
  std::shared_ptr<milliseconds> timeout = std::make_shared<milliseconds>();
};

World::World(double join_seconds) : threads_(available_cores()) {
  if (!started_by_mpi()) {
    refuse_other_launchers();
    return;
  }
  links_ = std::make_unique<Links>();
  set_timeout(join_seconds);
  prefer_shared_memory();
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  threads_ = share_of_cores();
  const BackendPtr backend = c10::make_intrusive<MpiBackend>(MPI_COMM_WORLD);
  all_ = Group(std::make_shared<Channel>(backend, links_->timeout));
  untimed_ = Group(std::make_shared<Channel>(backend, std::make_shared<milliseconds>(0)));
}

World::~World() {
  if (links_) MPI_Finalize();
}

Group World::split(int64_t colour) const {
  if (!links_) return {};
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, static_cast<int>(colour), static_cast<int>(rank()), &part);
  return Group(std::make_shared<Channel>(c10::make_intrusive<MpiBackend>(part), links_->timeout));
}

void World::set_timeout(double seconds) {
  if (links_) *links_->timeout = milliseconds(std::llround(std::ceil(seconds * 1000)));
}

void World::together(const std::function<void()>& task) const {
  std::string message;
  try {
    task();
  } catch (const InputError& error) {
    message = error.what();
  }
  const auto host = at::TensorOptions(at::kCPU);
  const Tensor lengths =
      untimed_.all_gather(at::full({1}, std::ssize(message), host.dtype(at::kLong)));
  const Tensor failed = lengths.nonzero();
  if (failed.numel() == 0) return;

  const auto first = failed[0].item<int64_t>();
  const auto length = lengths[first].item<int64_t>();
  message.resize(length);
  untimed_.broadcast(at::from_blob(message.data(), {length}, host.dtype(at::kByte)), first);
  if (first != 0) message += fmt::format(" (on rank {})", first);
  throw JobError(message, kBadInputStatus);
}

void World::abort(int status) const {
  if (links_) MPI_Abort(MPI_COMM_WORLD, status);
  std::_Exit(status);
}

}  // namespace switchyard::parallel
