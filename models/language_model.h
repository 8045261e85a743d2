#pragma once

#include "models/block.h"

namespace switchyard::models {

struct Decoded {
  Tensor x_BSD;    // Before the final norm.
  Tensors sums_N;  // Those of each layer with experts; see Routed.
};

// A decoder-only language model. Its parameters have the names of Qwen3-MoE's and DeepSeek-V3's
// files in every family, except that a layer's experts are stacked in one tensor.
class LanguageModel final : public nn::Module, public nn::BuiltIn {
 public:
  // With a split sequence, ids and labels are this rank's context chunks, and logits its part of
  // the vocabulary.
  explicit LanguageModel(ModelConfig config, const parallel::SequenceSplit& split = {});

  const ModelConfig& config() const { return config_; }
  at::Device device() const { return embedding_.weight->device(); }
  const std::vector<Block*>& blocks() const { return blocks_; }

  // All parameters, by the part of a forward that reads them. A tied head reads the embedding's
  // too.
  std::vector<nn::NamedParameter> embedding_parameters();
  std::vector<nn::NamedParameter> block_parameters(int64_t layer);
  std::vector<nn::NamedParameter> head_parameters();

  Tensor embed(const Tensor& ids_BS) const;
  // `positions_BS` isolates documents, as in data::Batch.
  Decoded decode(const Tensor& ids_BS, BlockRunner& runner, const Tensor& positions_BS = {}) const;
  // Decodes the tokens that follow those in `cache`, and adds them to it. Without gradients.
  Tensor extend(const Tensor& ids_BS, KvCache& cache) const;
  Tensor logits(const Tensor& x_BSD) const;
  // From {x_BSD, labels_BS} to the cross-entropy, summed over the labels that are not ignored.
  Tensors loss(const Tensors& x_and_labels) const;

 private:
  Tensor head_input(const Tensor& x_BSD) const;

  ModelConfig config_;
  parallel::Axis tensor_;
  nn::Attr<double>& embedding_scale_;
  nn::Attr<double>& logit_scale_;
  nn::Module& body_;
  Embedding& embedding_;
  std::vector<Block*> blocks_;
  RmsNorm* norm_;
  Linear* head_ = nullptr;  // Null when it is the embedding.
};

}  // namespace switchyard::models
