#include "base/error.h"
#include "base/process.h"
#include "parallel/fabric.h"
#include "parallel/mpi_backend.h"

namespace switchyard::parallel {
namespace {

// On one machine, Open MPI would spend a second probing for networks and then listen on them.
// This only fills in what the user has not chosen.
void prefer_shared_memory() {
  if (environment("OMPI_MCA_pml") || environment("OMPI_MCA_btl")) return;
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", OMPI_MAJOR_VERSION < 5 ? "self,vader" : "self,sm", 0);
}

class MpiFabric final : public Fabric {
 public:
  explicit MpiFabric(const Placement& place) : supervised_(place.supervised) {
    if (place.one_node) prefer_shared_memory();
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    require(provided == MPI_THREAD_MULTIPLE, "this MPI lacks MPI_THREAD_MULTIPLE; use Open MPI");
    control_ = c10::make_intrusive<MpiBackend>(MPI_COMM_WORLD, MpiBackend::Waiting::kAsleep);
    // Open MPI falls back to jobs of one if it cannot reach the launcher.
    require(control_->getSize() >= place.size,
            "MPI cannot reach the launcher's PMIx server; under srun, add --mpi=none");
  }
  ~MpiFabric() override { MPI_Finalize(); }

  BackendPtr control() const override { return control_; }
  bool notices_deaths() const override { return false; }

  BackendPtr connect(const std::vector<int64_t>& members) override {
    const int colour = members.size() == 1 ? MPI_UNDEFINED : static_cast<int>(members[0]);
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, colour, control_->getRank(), &part);
    if (part == MPI_COMM_NULL) return {};
    return c10::make_intrusive<MpiBackend>(part, MpiBackend::Waiting::kBusy);
  }

  [[noreturn]] void abort(int status) const override {
    if (!supervised_) MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
  }

 private:
  bool supervised_;
  BackendPtr control_;
};

}  // namespace

std::unique_ptr<Fabric> join_over_mpi(const Placement& place) {
  return std::make_unique<MpiFabric>(place);
}

}  // namespace switchyard::parallel
