// Kimi K2 (arXiv:2507.20534), which is DeepSeek-V3 under another name, and K2.5 around it.
#include "models/family.h"

namespace switchyard::models {

Family deepseek_v3_family();

Family kimi_k2_family() {
  Family family = deepseek_v3_family();
  family.model_types = {"kimi_k2"};
  family.serving.is_published_packed = true;
  family.serving.splits_tower_weights = true;
  family.wrapper = {"kimi_k25", "kimi_k2", "language_model.model."};
  return family;
}

}  // namespace switchyard::models
