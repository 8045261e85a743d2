#pragma once

#include "models/block_runner.h"
#include "models/prediction_layer.h"

namespace switchyard::models {

struct RoutingStats {
  int64_t layer;
  Tensor sums_N;  // These three are those of BlockOutput.
  Tensor load_E;
  Tensor dropped;
};

struct Decoded {
  Tensor x_BSD;                       // Before the final norm.
  std::vector<RoutingStats> routing;  // Of each layer with experts.
};

struct HeadInput {
  Tensor x_BSD;  // The last block's output.
  Tensor labels_BS;
};

// Both are float32.
struct TokenScores {
  Tensor log_probs_BS;  // Of each token's label, or 0 if that is ignored.
  Tensor log_sums_BS;   // The logsumexp of its logits.
};

// The one way to make a model, for training, planning, quantising and loading alike. It applies the
// config's transforms and then the caller's. The parameters have shapes, but no memory yet.
//
// With a split sequence, ids and labels are this rank's context chunks, and logits its part of the
// vocabulary.
std::unique_ptr<LanguageModel> build_model(const ModelConfig& config,
                                           const std::vector<ModelTransform>& transforms = {},
                                           const parallel::SequenceSplit& split = {});

// A decoder-only language model. Its parameters have the names of Qwen3-MoE's and DeepSeek-V3's
// files in every family, except that a layer's experts are stacked in one tensor.
class LanguageModel final : public nn::Module, public nn::BuiltIn {
 public:
  const ModelConfig& config() const { return config_; }
  at::Device device() const { return embedding_.weight->device(); }
  const std::vector<Block*>& blocks() const { return blocks_; }
  // Null unless the config has one. Its block is then the last of blocks(), and decode() leaves it
  // out.
  PredictionLayer* prediction_layer() const { return prediction_layer_; }

  // All parameters, by the part of a forward that reads them. A tied head reads the embedding's
  // too.
  std::vector<nn::NamedParameter> embedding_parameters();
  std::vector<nn::NamedParameter> block_parameters(int64_t layer);
  std::vector<nn::NamedParameter> head_parameters();  // With those around a prediction block.

  Tensor embed(const Tensor& ids_BS) const;
  // The layers from `first` up to `end`.
  Decoded run_blocks(Tensor x_BSD, BlockContext context, BlockRunner& runner, int64_t first,
                     int64_t end) const;
  // `positions_BS` isolates documents, as in data::Batch.
  Decoded decode(const Tensor& ids_BS, BlockRunner& runner, const Tensor& positions_BS = {}) const;
  // Decodes the tokens that follow those in `cache`, and adds them to it. Without gradients.
  Tensor extend(const Tensor& ids_BS, KvCache& cache) const;
  Tensor logits(const Tensor& x_BSD) const;
  // These two never hold the logits of all tokens. The first is this rank's share of the
  // cross-entropy, summed over the labels that are not ignored.
  Tensor loss(const HeadInput& in) const;
  TokenScores score(const HeadInput& in) const;
  // For a model with a prediction layer: its block's input from the last block's output and the
  // embedding of the next tokens, and loss() of its block's output.
  Tensor prediction_input(const PredictionLayer::Input& in) const;
  Tensor prediction_loss(const HeadInput& in) const;
  // Operands whose matmul() is the logits of this rank's own tokens, over the whole vocabulary,
  // before any cap.
  Operands whole_head(const Tensor& x_BSD) const;

 private:
  friend std::unique_ptr<LanguageModel> build_model(const ModelConfig&,
                                                    const std::vector<ModelTransform>&,
                                                    const parallel::SequenceSplit&);

  LanguageModel(ModelConfig config, const parallel::SequenceSplit& split);

  Tensor final_norm(const Tensor& x_BSD) const;
  Tensor loss_of_normed(const Tensor& normed_BSD, const Tensor& labels_BS) const;
  const nn::Parameter& head_weight() const { return head_ ? head_->weight : embedding_.weight; }
  Operands fold_head(const Tensor& normed_BSD) const;

  ModelConfig config_;
  parallel::Axis tensor_;
  nn::Attr<double>& embedding_scale_;
  nn::Attr<double>& logit_scale_;
  nn::Module& body_;
  Embedding& embedding_;
  std::vector<Block*> blocks_;
  TokenLayer* norm_;
  Linear* head_ = nullptr;  // Null when it is the embedding.
  PredictionLayer* prediction_layer_ = nullptr;
};

}  // namespace switchyard::models
