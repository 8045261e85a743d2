// Quantisation without text. Each matrix is rounded as it is written, and the model is never run.
#pragma once

#include "quantize/autoround.h"

namespace switchyard::quantize {

// Rejects a plan that cannot be carried out without a dataset, and says why.
void require_data_free(const Plan& plan, const Layout& layout);

// For one rank. Returns the quantize.json of the first format.
Json quantize_without_data(const FloatModel& float_model, const Plan& plan, const Layout& layout,
                           const Destination& destination, at::Device device);

}  // namespace switchyard::quantize
