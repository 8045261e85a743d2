// An adapter as peft saves it. docs/lora.md describes the files.
#pragma once

#include "models/adapters/adapter.h"

namespace switchyard::models {

inline constexpr const char* kPeftConfig = "adapter_config.json";
inline constexpr const char* kPeftWeights = "adapter_model.safetensors";

class PeftFolder {
 public:
  // Rejects what is no plain LoRA. `key` names the option that gave the folder.
  PeftFolder(const fs::path& folder, std::string_view key);

  const LoraConfig& config() const { return config_; }  // Without its target_modules.
  // The rows of its embedding, if it has one of its own.
  std::optional<int64_t> vocab_size() const;
  uint64_t fingerprint() const;
  // Rejects an adapter whose tensors do not fit that model.
  Adapter read(const ModelConfig& base) const;

 private:
  fs::path folder_;
  std::string source_;
  LoraConfig config_;
  std::optional<double> gate_up_alpha_;
  std::map<std::string, Tensor> tensors_;  // By their names in a model of text alone.
};

// `adapter` was trained with `config`, and `base_name` is a folder or a hub id.
void write_peft_folder(const fs::path& folder, const Adapter& adapter, const LoraConfig& config,
                       const ModelConfig& base, const std::string& base_name);

}  // namespace switchyard::models
