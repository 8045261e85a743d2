// The job's `profiling` section: which steps are traced, the trace files, and the table.
#pragma once

#include <map>
#include <optional>

#include "trainer/inputs.h"
#include "trainer/metrics/kernel_trace.h"
#include "trainer/metrics/op_trace.h"

namespace switchyard::trainer {

class Profiler {
 public:
  Profiler(const Inputs& inputs, int64_t rank);

  // Runs `work`, which is that step, and traces it if it is due.
  void run_step(int64_t step, const std::function<void()>& work);
  // This rank's time per traced step, by operator and by collective. Empty if none was traced.
  std::string table() const;

 private:
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
  };

  int64_t end_of_trace(int64_t step) const;
  void add(const Timeline& timeline, int64_t step, double start, double length);
  void write_trace(int64_t step);

  const Job& job_;
  at::Device device_;
  int64_t rank_;
  Json events_ = Json::array();
  std::optional<KernelTrace> kernels_;  // On a GPU, from the first step of a trace to its last.
  std::map<std::string, Total> operators_;
  std::map<std::string, Total> collectives_;
  Total steps_;
};

}  // namespace switchyard::trainer
