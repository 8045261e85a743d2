// What Gemma's families share.
#pragma once

#include "models/family.h"

namespace switchyard::models {

// Dense layers with four norms and GELU, in which all but every `pattern`-th have a window.
ModelConfig read_gemma(ConfigReader& file, const char* architecture, int64_t vocab_size,
                       int64_t num_layers, int64_t window, int64_t pattern);

// The section of rope_parameters for one type of layer, over heads of `head_dim`. It fills in the
// defaults.
RopeConfig read_rope_of_layers(nlohmann::json& all, const char* layer_type, int64_t head_dim,
                               double theta);

GgufSpec gemma_gguf(const ModelConfig& config, std::string architecture);

}  // namespace switchyard::models
