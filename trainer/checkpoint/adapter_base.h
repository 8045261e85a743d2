// A checkpoint of adapters holds no frozen weight. It names the model that has them.
#pragma once

#include "models/adapters/adapter.h"
#include "trainer/checkpoint/checkpoint_files.h"

namespace switchyard::trainer {

struct Inputs;

// model.path, in a form that does not depend on the working directory.
std::string base_name(const Inputs& inputs);
void write_base_name(const fs::path& checkpoint, const Inputs& inputs);

// Off for a checkpoint that holds the whole model.
models::LoraConfig recorded_lora(const Manifest& manifest);
// Rejects a job that would go on from this checkpoint over other weights, or in the other way.
void require_same_base(const CheckpointReader& checkpoint, const Inputs& inputs);
// `given` is where the base is now, or empty if it has not moved. Rejects other weights.
models::WeightFiles open_base(const CheckpointReader& checkpoint, models::ModelConfig config,
                              const std::string& given);

}  // namespace switchyard::trainer
