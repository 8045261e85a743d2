// Filling a model's parameters, from a seed or from a Hugging Face folder, and saving them.
// `experts` is the group that the model's experts were sharded over.
#pragma once

#include <map>

#include "base/files.h"
#include "models/language_model.h"
#include "parallel/group.h"

namespace switchyard::models {

// The name under which a file holds one expert of a stacked parameter.
std::string expert_tensor_name(const std::string& parameter, int64_t expert);

// Calls `visit` with each tensor that this rank holds, as a file names and shapes it.
void for_each_file_tensor(nn::Module& model, const parallel::Group& experts,
                          const std::function<void(const std::string&, const Tensor&)>& visit,
                          const std::string& prefix = "");

// A tensor's values follow from the seed and its name, so they are the same on every layout.
void initialize_weights(LanguageModel& model, uint64_t seed, const parallel::Group& experts = {});

// The safetensors of a folder, single or sharded, float or packed by AutoRound. They are mapped,
// so a rank reads only what it loads.
class WeightFiles {
 public:
  // Rejects missing, damaged and surplus tensors, and shapes that `config` does not give.
  WeightFiles(const fs::path& folder, const ModelConfig& config);

  void load_into(LanguageModel& model, const parallel::Group& experts = {}) const;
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

// Gathers one parameter at a time. All of `experts` call it; its first rank writes the file.
void save_weights(LanguageModel& model, const fs::path& file, at::ScalarType dtype,
                  const parallel::Group& experts = {});

}  // namespace switchyard::models
