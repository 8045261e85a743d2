// What all ranks do about the first one's folder before they train. `folder` is null on the others.
#pragma once

#include "parallel/world.h"
#include "trainer/run_folder.h"
#include "trainer/trainer.h"

namespace switchyard::trainer {

// Returns the token of the folder's lock. If the job saves or resumes, rejects a folder that some
// rank does not share with the first.
std::string require_shared_folder(const Inputs& inputs, RunFolder* folder,
                                  const parallel::World& world);

// Loads the folder's origin, if it has one, or the newest before it that proves whole.
void resume(Trainer& trainer, const Inputs& inputs, RunFolder* folder,
            const parallel::World& world);

}  // namespace switchyard::trainer
