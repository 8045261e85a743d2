// `switchyard export`: a checkpoint's weights as a Hugging Face folder.
#pragma once

#include "formats/shards.h"
#include "parallel/device_names.h"
#include "quantize/autoround.h"

namespace switchyard::trainer {

struct ExportSettings {
  std::string output_dir;
  at::ScalarType dtype = parallel::kAutoDtype;
  std::string max_shard_size = "5GB";
  bool overwrite = false;
  std::string base;

  Options options();  // Bound to this object.
};

using WeightSource = std::function<at::Tensor(const models::FileTensor&)>;
// Writes a model's safetensors. Rejects a weight that `dtype` cannot hold, and names the `remedy`.
void write_weights(const WeightSource& source, const models::ModelConfig& config,
                   const models::Carried& carried, at::ScalarType dtype, const fs::path& folder,
                   const char* remedy, double shard_bytes = formats::kUsualShardBytes);

// `source` is a checkpoint, or a run's folder for its newest. One tensor is in memory at a time.
void export_checkpoint(const fs::path& source, const ExportSettings& settings);

// Whether it is a checkpoint, or a run's folder with some.
bool holds_checkpoint(const fs::path& folder);
// That one's weights, or the newest's, in float32 as they were trained.
quantize::FloatModel open_checkpoint(const fs::path& source, const char* key);

}  // namespace switchyard::trainer
