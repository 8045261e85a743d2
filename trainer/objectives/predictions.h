// What an objective can ask about the model's output for one microbatch.
//
// B sequences, S positions, s those on this rank, D width, V vocabulary, T tokens of a chunk.
#pragma once

#include "compile/tensor_struct.h"
#include "data/corpus.h"
#include "models/language_model.h"

namespace switchyard::trainer {

using at::Tensor;

// The model's head, with its compiled regions.
struct CompiledHead {
  template <typename Result>
  using Region = compile::TypedRegion<models::LanguageModel, models::HeadInput, Result>;

  CompiledHead(models::LanguageModel& of, parallel::SequenceSplit over,
               const compile::RegionOptions& options);
  std::vector<compile::RegionReport> reports() const;

  models::LanguageModel& model;
  parallel::SequenceSplit split;
  Region<Tensor> loss;
  Region<models::TokenScores> scores;
  Region<Tensor> prediction_loss;
};

// It is computed once its term says which tokens count, and only as this rank's share of a sum. So
// it can be a term's value and nothing else.
class FusedCrossEntropy {
  friend class Predictions;
  friend class Terms;

  using Share = std::function<Tensor(const Tensor& labels_BS)>;

  FusedCrossEntropy(Tensor labels_BS, Share share)
      : labels_BS_(std::move(labels_BS)), share_(std::move(share)) {}

  Tensor labels_BS_;
  Share share_;
};

// Arguments and results cover whole sequences and the whole vocabulary, however the job splits
// them, and results have gradients. The logits of all tokens never exist at once. Each call that
// needs logits multiplies by the head again.
class Predictions {
 public:
  // `x_BsD` is this rank's part of the last block's output, and `ahead_BsD` that of the prediction
  // layer's block.
  Predictions(CompiledHead& head, Tensor x_BsD, Tensor ahead_BsD = {})
      : head_(head), x_BsD_(std::move(x_BsD)), ahead_BsD_(std::move(ahead_BsD)) {}

  // As a term's value, the same as -log_probs(labels_BS), and faster.
  FusedCrossEntropy cross_entropy(const Tensor& labels_BS) const;
  // The same of the prediction layer, for an objective that trains it.
  FusedCrossEntropy cross_entropy_after_next(const Tensor& labels_BS) const;

  // Each token's log p(label), which is 0 for an ignored label, and the logsumexp of its logits.
  models::TokenScores score(const Tensor& labels_BS) const;
  Tensor log_probs(const Tensor& labels_BS) const { return score(labels_BS).log_probs_BS; }

  // For anything else that needs logits. `map` takes some tokens' float32 logits and their entries
  // of `given_BS`, which may have more dimensions, and returns [T]; the result is [B, S]. The
  // backward pass calls `map` again, so it must capture local variables by value.
  using LogitMap = std::function<Tensor(const Tensor& logits_TV, const Tensor& given_T)>;
  Tensor map_logits(const Tensor& given_BS, const LogitMap& map) const;

  // The last block's output, before the final norm, as [B, S, D].
  Tensor hidden_states() const;
  // What the same norm and head predict from other hidden states.
  Predictions with_hidden_states(const Tensor& x_BSD) const;

  const models::LanguageModel& model() const { return head_.model; }
  int64_t num_ranks() const { return head_.split.size(); }  // Those that share each sequence.

 private:
  void require_whole_sequences(const Tensor& x_BS) const;
  models::HeadInput with_labels(const Tensor& labels_BS) const;

  CompiledHead& head_;
  Tensor x_BsD_;
  Tensor ahead_BsD_;
};

}  // namespace switchyard::trainer
