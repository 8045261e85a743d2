#pragma once

#include "base/options.h"
#include "models/adapters/lora_config.h"

namespace switchyard::trainer {

struct Job;

// The `lora` section of a job.
struct LoraSettings : models::LoraConfig {
  std::optional<std::string> path;

  void declare(Options& options);
  void save_token_tables();  // For a job that has new tokens to learn.
};

// Fills in what the adapter at lora.path decides, and rejects what cannot go with an adapter.
void settle_lora(Job& job);

}  // namespace switchyard::trainer
