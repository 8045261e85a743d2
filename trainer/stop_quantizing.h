#pragma once

#include <thread>

#include "parallel/world.h"

namespace switchyard::trainer {

// For as long as it lives, a signal that StopSignals catches ends the job at once, as one whose
// work is saved. Quantising saves as it goes.
std::jthread stop_at_a_signal(const parallel::World& world);

}  // namespace switchyard::trainer
