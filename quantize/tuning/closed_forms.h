// The model as it would be without tuning, which any tuned result has to beat. The store keeps only
// each group's range for this, and the weights are rounded again when they are asked for.
#pragma once

#include "quantize/step_store.h"

namespace switchyard::quantize {

// Both need the part that holds the tensor to be finished. `task` and `store` must outlive them.
QuantizedReader rounded_to_nearest(const Task& task, const Store& store);
// What iters = 0 gives: each part has searched scales, unless rounding to nearest did better there.
QuantizedReader rounded_without_tuning(const Task& task, const Store& store);

// With no store: scales are searched if the plan says so, from the weights alone.
// `layout` must outlive it.
QuantizedReader rounded_without_data(const Plan& plan, const Layout& layout, WeightReader floats,
                                     at::Device device);

}  // namespace switchyard::quantize
