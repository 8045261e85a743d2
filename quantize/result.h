// The last step: choosing what to ship, writing it, and checking what was written.
#pragma once

#include "quantize/export/output.h"
#include "quantize/step_store.h"

namespace switchyard::quantize {

// Measures the tuned model and the closed forms, each as the format would store it, and publishes
// the one with the least KL. Returns its quantize.json, which is `report` with the figures. The
// report's `seconds` gain the time of writing. Only the first rank calls it.
Json publish_best(const Task& task, const FloatModel& float_model, const Store& store,
                  const Output& output, Json report);

// The same for a model that there is no text to measure on.
Json publish_unmeasured(const Rounded& model, const Output& output, const std::string& prefix,
                        Json report);

}  // namespace switchyard::quantize
