// How generation chooses its tokens, and when it stops.
#pragma once

#include <ATen/ATen.h>

#include "base/json.h"

namespace switchyard::models {

struct Sampling {
  int64_t max_new_tokens = 128;
  double temperature = 0;  // 0 takes the likeliest token.
  int64_t seed = 0;
  int64_t top_k = 0;                // Only so many of the likeliest tokens take part; 0 is all.
  double top_p = 1;                 // Of those, only the fewest whose probabilities add up to this.
  std::vector<int64_t> end_tokens;  // Beside those of the model's config.
};

// The chance of each token, at a temperature above 0.
at::Tensor probabilities(const at::Tensor& logits_V, const Sampling& sampling);

// Draws on the host, so a seed means the same on any device.
class Sampler {
 public:
  explicit Sampler(Sampling sampling);
  int32_t operator()(const at::Tensor& logits_V);

 private:
  Sampling sampling_;
  at::Generator generator_;
};

// What a generation_config.json says.
struct GenerationConfig {
  GenerationConfig(const nlohmann::json& file, int64_t vocab_size);

  std::vector<int64_t> end_tokens;
  std::string sampling_flags;            // Those that sample as it suggests, if it does.
  std::vector<std::string> unsupported;  // Its other settings that would change the text.
};

}  // namespace switchyard::models
