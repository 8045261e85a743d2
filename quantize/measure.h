// How far rounding has moved a model. It runs on one rank, in float32, a part at a time.
#pragma once

#include "quantize/task.h"

namespace switchyard::quantize {

// Throws unless the files give each weight exactly as it was tuned, and the rest as they were.
void verify(const Format& format, const Rounded& model, const WeightReader& read_back);

// {"float", "rtn", "tuned"}, each with tokens, loss and perplexity on the measuring windows. The
// last two add kl and, with experts, the share of tokens that a layer has `rerouted`.
Json measure(const Task& task, const WeightReader& tuned, const NamedTensors& input_ranges);

}  // namespace switchyard::quantize
