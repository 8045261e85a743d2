#pragma once

#include "models/hf/folder.h"

namespace switchyard::models {

// A folder's model, whole, on this process, for evaluating and generating. Layers whose scheme
// rounds their inputs do so.
struct LoadedModel {
  // What becomes of layers that the folder has as integers. All others become floats.
  enum class Integers : uint8_t { kPacked, kExpanded };

  LoadedModel(const fs::path& folder, std::string_view key, at::Device device = at::kCPU,
              at::ScalarType dtype = at::kFloat, Integers integers = Integers::kPacked);

  struct ForInference {
    // Lets a CPU multiply integer weights, and floats of 16 bits, with its integer dot products.
    // See kernels::PackedMatrix.
    bool may_round = true;
    std::string adapter;  // A peft adapter's folder, if any. Its updates stay beside the weights.
  };

  // The same, in the form that a CPU runs fastest, above all under c10::InferenceMode. The float
  // matrices of built-in layers are packed too, and so have no gradients. On a CPU, `dtype` applies
  // only to those matrices and the embedding, all else is float32, and a tied head becomes a
  // layer of its own, so that the model's config no longer says that it is tied.
  LoadedModel(const fs::path& folder, std::string_view key, at::Device device, at::ScalarType dtype,
              const ForInference& form);

  std::unique_ptr<LanguageModel> model;
  TokenizerFiles tokenizer_files;
  at::ScalarType stored_dtype;
};

}  // namespace switchyard::models
