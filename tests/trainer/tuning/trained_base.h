// A tiny trained model, for jobs that start from one.
#pragma once

#include "tests/trainer/checkpoints.h"

namespace switchyard::test {

// Returns the folder of the model.
inline std::string train_base(const Scratch& scratch, const std::string& name,
                              const Words& flags = {}) {
  trainer::run_job(tiny_job(scratch, Words{"--training.steps=1", "--compile.enable=false",
                                           "--data.validation=[]", "--checkpoint.enable=false",
                                           "--job.dump_folder", scratch / name} +
                                         flags),
                   world());
  return scratch / name / "model";
}

}  // namespace switchyard::test
