// LibTorch's communication interface over MPI's non-blocking collectives.
#pragma once

#include <mpi.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/backends/fabric.h"
#include "parallel/backends/mpi_progress.h"

namespace switchyard::parallel {

// Work::wait ignores its timeout. Work::abort, from any thread, makes a receive's wait return
// false.
class MpiBackend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  // Open MPI makes progress only while it is called, so a wait polls: at once, or between sleeps
  // where waits are long and the core is better spent elsewhere.
  enum class Waiting : uint8_t { kBusy, kAsleep };

  struct Settings {
    Waiting waiting;
    // If set, it advances an operation from its start until it is waited for.
    std::shared_ptr<MpiProgress> progress;
    bool one_node = true;  // Of the whole job.
  };

  // Communicators are few and live as long as the job, so MPI_Finalize is left to free them.
  MpiBackend(MPI_Comm communicator, Settings settings);

  // NOLINTNEXTLINE(readability-const-return-type): the base class declares it so.
  const std::string getBackendName() const override {
    return settings_.one_node ? kMpiOnOneNode : "mpi";
  }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(std::vector<at::Tensor>& tensors,
                    const c10d::BroadcastOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions&) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows, const c10d::AllToAllOptions&) override;
  WorkPtr send(std::vector<at::Tensor>& tensors, int to, int tag) override;
  WorkPtr recv(std::vector<at::Tensor>& tensors, int from, int tag) override;
  WorkPtr recvAnysource(std::vector<at::Tensor>& tensors, int tag) override;

 private:
  MPI_Comm communicator_;
  Settings settings_;
};

}  // namespace switchyard::parallel
