#include <set>

#include "base/error.h"
#include "base/process.h"
#include "parallel/backends/fabric.h"
#include "parallel/backends/mpi_backend.h"
#include "parallel/backends/shared_memory.h"
#include "parallel/bootstrap/sockets.h"

namespace switchyard::parallel {
namespace {

// On one machine, Open MPI would spend a second probing for networks and then listen on them.
// This only fills in what the user has not chosen.
void prefer_shared_memory() {
  if (environment("OMPI_MCA_btl")) return;
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", OMPI_MAJOR_VERSION < 5 ? "self,vader" : "self,sm", 1);
}

void avoid_a_full_dev_shm(const Placement& place) {
  if (place.supervised) return;  // Our launcher has chosen.
  const int64_t ranks_here = place.one_node ? place.size : available_cores();
  const auto folder = shared_memory_folder(std::max<int64_t>(ranks_here, 1));
  if (!folder || *folder == "/dev/shm") return;
  setenv(OMPI_MAJOR_VERSION < 5 ? "OMPI_MCA_btl_vader_backing_directory"
                                : "OMPI_MCA_btl_sm_backing_directory",
         folder->c_str(), 0);
}

// The interface over which Open MPI sends TCP, unless it has several.
std::optional<std::string> only_tcp_interface() {
  const auto choice = environment("OMPI_MCA_btl_tcp_if_include");
  std::set<std::string> names;
  for (const Interface& interface : network_interfaces()) {
    if (choice ? interface.matches(*choice) : interface.name != "lo") names.insert(interface.name);
  }
  const bool is_list = choice && choice->find(',') != std::string::npos;
  return names.size() == 1 && !is_list ? std::optional(*names.begin()) : std::nullopt;
}

// Open MPI listens on every interface, even on those that it is told not to use.
void confine_mpi_listeners() {
  const auto interface = only_tcp_interface();
  if (!interface) return;
  for (const TcpSocket& socket : open_tcp_sockets()) {
    if (socket.listens && socket.own.is_wildcard()) confine_listener(socket.descriptor, *interface);
  }
}

class MpiFabric final : public Fabric {
 public:
  explicit MpiFabric(const Placement& place)
      : supervised_(place.supervised), one_node_(place.one_node) {
    if (place.one_node) prefer_shared_memory();
    avoid_a_full_dev_shm(place);
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    require(provided == MPI_THREAD_MULTIPLE, "this MPI lacks MPI_THREAD_MULTIPLE; use Open MPI");
    confine_mpi_listeners();
    control_ = c10::make_intrusive<MpiBackend>(
        MPI_COMM_WORLD, MpiBackend::Settings{MpiBackend::Waiting::kAsleep, nullptr, one_node_});
    // Open MPI falls back to jobs of one if it cannot reach the launcher.
    require(control_->getSize() >= place.size,
            "MPI cannot reach the launcher's PMIx server; under srun, add --mpi=none");
    progress_ = std::make_shared<MpiProgress>();
  }
  ~MpiFabric() override {
    progress_->stop();
    MPI_Finalize();
  }

  BackendPtr control() const override { return control_; }
  bool notices_deaths() const override { return false; }

  BackendPtr connect(const std::vector<int64_t>& members) override {
    const int colour = members.size() == 1 ? MPI_UNDEFINED : static_cast<int>(members[0]);
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, colour, control_->getRank(), &part);
    if (part == MPI_COMM_NULL) return {};
    return c10::make_intrusive<MpiBackend>(
        part, MpiBackend::Settings{MpiBackend::Waiting::kBusy, progress_, one_node_});
  }

  [[noreturn]] void abort(int status) const override {
    if (!supervised_) MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
  }

 private:
  bool supervised_;
  bool one_node_;
  std::shared_ptr<MpiProgress> progress_;
  BackendPtr control_;
};

}  // namespace

std::unique_ptr<Fabric> join_over_mpi(const Placement& place) {
  return std::make_unique<MpiFabric>(place);
}

}  // namespace switchyard::parallel
