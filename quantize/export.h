#pragma once

#include "models/folder.h"
#include "quantize/tuner.h"

namespace switchyard::quantize {

// Writes `source` with `weights` in place of its own, as a Hugging Face folder in plan.format.
void export_model(models::LoadedModel& source, const QuantizedWeights& weights, const Plan& plan,
                  const fs::path& folder);

}  // namespace switchyard::quantize
