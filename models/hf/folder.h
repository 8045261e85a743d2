// Hugging Face folders: config.json, the weights, and the files that go with them.
#pragma once

#include "data/corpus.h"
#include "models/hf/carried.h"
#include "models/hf/tokenizer_files.h"
#include "models/hf/weights.h"

namespace switchyard::models {

// The config.json, as unwrapped() gives it. Rejects what is not a folder with one. `key` names the
// option that gave it.
nlohmann::json read_config_json(const fs::path& folder, std::string_view key);
// For a model that is run and not trained: it may ask for dropout and jitter.
ModelConfig read_model_config(const fs::path& folder, std::string_view key);
// Says that the weights beside it are floats of `dtype`, or packed as `quantization` describes,
// and that the carried tensors are among them. The code that it names is written with it.
void write_config_json(const fs::path& folder, const ModelConfig& config, at::ScalarType dtype,
                       const Carried& carried = {}, const nlohmann::json& quantization = {});

// Whether a folder holds a model, or part of one.
bool holds_model(const fs::path& folder);
// The names of that model's files, which would mislead a reader if another were put beside them.
std::vector<fs::path> model_files(const fs::path& folder);

}  // namespace switchyard::models
