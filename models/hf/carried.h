// What a model's folder holds that Switchyard neither trains nor runs, and hands on to its outputs:
// a multimodal wrapper's towers, layers for multi-token prediction, and the Python modules that
// auto_map names.
#pragma once

#include "formats/safetensors.h"
#include "models/config.h"
#include "models/hf/file_tensors.h"
#include "models/hf/stored_weights.h"

namespace switchyard::models {

// Its tensors stay in their mapped files until they are read.
class Carried {
 public:
  // A checkpoint keeps the tensors in this file.
  static constexpr const char* kCheckpointFile = "carried.safetensors";

  Carried() = default;
  // From the Hugging Face folder whose weights a model with this config has loaded.
  Carried(const fs::path& folder, const ModelConfig& config);
  static Carried from_checkpoint(const fs::path& folder, const ModelConfig& config);
  // Adds a prediction layer that has been trained, for a model that is to go on without it.
  void add_prediction_layer(const ModelConfig& config, at::ScalarType dtype,
                            const std::function<Tensor(const FileTensor&)>& read);

  // Floats keep their type and their bits. Quantised weights become floats of the model's type.
  const std::vector<formats::TensorEntry>& entries() const { return entries_; }
  // The linear layers among them, which a quantised folder must list as float. Stacked experts
  // are named one by one.
  std::vector<std::string> layer_names() const;
  Tensor read(const std::string& name) const;
  void write_tensors(const fs::path& file) const;  // On their own, for a checkpoint.

  void write_code(const fs::path& folder) const;
  // Makes the config.json of a model promise what it has or carries, and no more.
  void describe(const ModelConfig& config, nlohmann::json& json) const;

 private:
  void take_tensors(StoredWeights& stored, const ModelConfig& config);
  void add(const std::string& name, StoredWeight weight, at::ScalarType dtype);

  std::vector<formats::TensorEntry> entries_;
  std::map<std::string, StoredWeight> weights_;
  int64_t prediction_layers_ = 0;
  std::optional<std::map<std::string, std::string>> code_;  // Unset if auto_map cannot be kept.
};

using NamedTensors = std::map<std::string, Tensor>;

int64_t count_prediction_layers(const NamedTensors& tensors, const ModelConfig& config);
// Each removes some tensors from those of a folder, and returns them: the prediction layers', and
// those of a wrapper that are not the language model's.
NamedTensors extract_prediction_layers(NamedTensors& tensors, const ModelConfig& config);
NamedTensors extract_towers(NamedTensors& tensors, const ModelConfig& config);

}  // namespace switchyard::models
