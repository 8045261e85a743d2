#include "trainer/metrics/kernel_trace.h"

#include <torch/csrc/autograd/profiler_kineto.h>

#include "base/log.h"

namespace switchyard::trainer {

KernelTrace::KernelTrace() {
  namespace impl = torch::profiler::impl;
  const impl::ProfilerConfig config(impl::ProfilerState::KINETO);
  const std::set activities{impl::ActivityType::CUDA};
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
}

KernelTrace::~KernelTrace() {
  try {
    if (is_recording_) torch::autograd::profiler::disableProfiler();
  } catch (const std::exception& error) {
    log::warn_on_any_rank(fmt::format("the profiler did not stop: {}", error.what()));
  }
}

void KernelTrace::save(const fs::path& file) {
  is_recording_ = false;
  torch::autograd::profiler::disableProfiler()->save(file);
}

}  // namespace switchyard::trainer
