// What fine-tuning has changed in a base model, whole and on the host.
//
// K inputs, N outputs, R the rank.
#pragma once

#include "models/adapters/lora.h"
#include "models/hf/weights.h"

namespace switchyard::models {

// Both maps go by the FileTensor::name of the base's tensor, and hold float32.
struct Adapter {
  struct Update {
    Tensor a_RK;
    Tensor b_NR;
    double scale;
  };

  // From those file_tensors() of a model with add_lora() that are not of its base.
  static Adapter of_trained(const std::map<std::string, Tensor>& tensors, double scale);

  // One whole tensor of the merged model. The base's must be float32 or narrower.
  Tensor merged(const FileTensor& tensor, const WeightFiles& base) const;
  // Adds its updates to a model that has its weights, float or packed. Not what it replaces.
  void attach_to(LanguageModel& model, const at::TensorOptions& options) const;

  // These two are for a model with add_lora(config). The first rejects updates that such a model
  // cannot hold; `key` names the option that gave them.
  void require_fit(LanguageModel& model, const LoraConfig& config, std::string_view key) const;
  // Leaves alone the pieces that it has nothing for.
  void load_into(LanguageModel& model, Pieces pieces, const LoraConfig& config) const;

  std::map<std::string, Update> updates;
  std::map<std::string, Tensor> replaced;
};

}  // namespace switchyard::models
