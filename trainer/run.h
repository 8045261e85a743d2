#pragma once

#include "parallel/world.h"
#include "trainer/job.h"

namespace switchyard::trainer {

// Checks the job, trains, saves the model, and quantises it if asked. Every rank calls it. Bad
// input is found before anything is written.
void run_job(const Job& job, parallel::World& world);

// Runs `task` on the first rank, with every core that it may use, while the others sleep.
void run_alone(const parallel::World& world, const std::function<void()>& task);

}  // namespace switchyard::trainer
