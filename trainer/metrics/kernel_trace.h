#pragma once

#include "base/files.h"

namespace switchyard::trainer {

// While it lives, LibTorch's profiler records every kernel and copy that CUDA runs for this
// process, timed by the GPU itself. It must be saved and destroyed on the thread that made it.
class KernelTrace {
 public:
  KernelTrace();
  KernelTrace(const KernelTrace&) = delete;
  KernelTrace& operator=(const KernelTrace&) = delete;
  ~KernelTrace();

  // Stops recording and writes a Chrome trace. Kernels that have not finished are left out.
  void save(const fs::path& file);

 private:
  bool is_recording_ = true;
};

}  // namespace switchyard::trainer
