#pragma once

#include "base/options.h"

namespace switchyard::trainer {

// The `checkpoint` section of a job.
struct SavingSettings {
  bool enable = false;
  std::string export_dtype = "auto";

  void declare(Options& options);
};

}  // namespace switchyard::trainer
