// What all ranks do about the first one's folder before they train. `folder` is null on the others.
#pragma once

#include "parallel/world.h"
#include "trainer/checkpoint/run_folder.h"
#include "trainer/trainer.h"

namespace switchyard::trainer {

// Where the job leaves it to `auto`: a run goes on in the dtype that it began in, and a new one
// takes bfloat16 only if every rank would.
void settle_compute_dtype(Inputs& inputs, const parallel::World& world);

// Counts training.epochs, if the job has them, from the checkpoint that it goes on from.
void count_steps_from_start_point(Inputs& inputs, const parallel::World& world);

// What the first rank has found there.
struct Start {
  std::string token;  // Of the folder's lock.
  std::optional<fs::path> checkpoint;
};

// If the job saves or resumes, rejects a folder that some rank does not share with the first.
Start agree_on_start(const Inputs& inputs, RunFolder* folder, const parallel::World& world);

// Loads that start's checkpoint, or the newest before it that proves whole.
void resume(Trainer& trainer, const Inputs& inputs, fs::path checkpoint, RunFolder* folder,
            const parallel::World& world);

}  // namespace switchyard::trainer
