// The means by which a job's ranks are connected: it makes the back end of each group.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/deadline.h"
#include "parallel/bootstrap/placement.h"

namespace switchyard::parallel {

// The name of an MPI back end whose job has one machine.
inline constexpr const char* kMpiOnOneNode = "mpi-one-node";

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Back ends keep no time: the watchdog does, since it can tell whose fault a delay is.
inline constexpr std::chrono::milliseconds kForever = std::chrono::years(100);

class Fabric {
 public:
  virtual ~Fabric() = default;

  // All ranks, for small tensors in host memory. Its waits sleep, and any thread may use it.
  virtual BackendPtr control() const = 0;
  // The back end for `members`, which include this rank; null for one alone. All ranks call it.
  virtual BackendPtr connect(const std::vector<int64_t>& members) = 0;
  // Whether an operation fails when its peer has died. If not, the launcher must end the job.
  virtual bool notices_deaths() const = 0;
  // Ends this process, and the others if it has the means.
  [[noreturn]] virtual void abort(int status) const = 0;
};

// Both return once every rank has joined.
std::unique_ptr<Fabric> join_over_mpi(const Placement& place);
std::unique_ptr<Fabric> join_over_gloo(const Placement& place, Deadline& deadline);

}  // namespace switchyard::parallel
