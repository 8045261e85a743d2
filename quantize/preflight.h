// What is checked before tuning, so that nothing is refused only after hours.
#pragma once

#include "quantize/autoround.h"
#include "quantize/export/output.h"
#include "quantize/task.h"

namespace switchyard::quantize {

// A result that is to be written, or one that a command had written just before it was killed.
struct PendingOutput {
  Output output;
  std::optional<Json> report;
};

// Rejects an output folder that holds another result.
std::vector<PendingOutput> claim_outputs(const Plan& plan, const Destination& destination,
                                         const Json& settings, bool was_interrupted);

// Rejects a weight that is not finite, or that a format cannot store. Since it reads the whole
// model, it returns a hash of all of it.
uint64_t check_weights(const Plan& plan, const Layout& layout, const FloatModel& float_model);

// One tuning serves all formats, so each must want the schemes that the first does.
void require_one_layout(const Plan& plan, const Layout& layout, const FloatModel& float_model);

// `memory` is the bytes that a rank has. Before the task has its ranks, `sharers` is the most that
// could divide the need among them.
void require_memory_to_tune_model(const Task& task, int64_t memory, int64_t sharers = 1);

}  // namespace switchyard::quantize
