// Filling a model's parameters, from a seed or from a Hugging Face folder, and saving them.
#pragma once

#include <map>

#include "base/files.h"
#include "models/file_tensors.h"
#include "models/language_model.h"

namespace switchyard::models {

// A tensor's values follow from the seed and its name, so they are the same on every layout.
void initialize_weights(const ModelConfig& config, Pieces pieces, uint64_t seed);

// The safetensors of a folder, single or sharded, float or packed by AutoRound. They are mapped,
// so a rank reads only what it loads.
class WeightFiles {
 public:
  // Rejects missing, damaged and surplus tensors, and shapes that `config` does not give.
  WeightFiles(const fs::path& folder, const ModelConfig& config);

  void load_into(Pieces pieces) const;
  at::ScalarType dtype() const { return dtype_; }  // The embedding's.
  // Tells apart the results of different training runs. It reads only the start of each tensor.
  uint64_t fingerprint() const;

 private:
  Tensor read(const std::string& name) const;
  void check(const ModelConfig& config) const;

  fs::path folder_;
  std::map<std::string, Tensor> tensors_;
  int64_t bits_ = 0;
  int64_t group_size_ = 0;
  at::ScalarType dtype_;
};

// All of `ranks` call it, and the first writes the file.
void save_weights(LanguageModel& model, Pieces pieces, const fs::path& file, at::ScalarType dtype,
                  const parallel::Group& ranks = {});

}  // namespace switchyard::models
