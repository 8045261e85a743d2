// A multimodal wrapper's config.json has the language model's as its text_config. Within the
// program it is inside out: the language model's keys are at the top, where jobs set them, and the
// wrapper's are under kOuterConfig.
#pragma once

#include "models/family.h"

namespace switchyard::models {

inline constexpr const char* kOuterConfig = "outer_config";

// Each is the other's inverse, and leaves any other config as it is. A wrapper's model_type without
// a text_config means the language model alone.
nlohmann::json unwrapped(nlohmann::json config);
nlohmann::json wrapped(nlohmann::json config);

const Wrapper* wrapper_of(const nlohmann::json& unwrapped_config);  // Null if it has none.

}  // namespace switchyard::models
