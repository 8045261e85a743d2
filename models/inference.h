// Evaluation and generation, on one process.
#pragma once

#include <span>

#include "data/corpus.h"
#include "models/language_model.h"
#include "models/sampling.h"

namespace switchyard::models {

// Means per scored token, in nats.
struct Score {
  int64_t tokens = 0;
  double loss = 0;
  std::optional<double> kl;  // KL(reference || model)

  double perplexity() const { return std::exp(loss); }
  Json to_json() const;
};

// Adds batches up to a Score. It holds the logits of only a few tokens at a time, so its memory
// grows with neither the window nor the vocabulary.
class ScoreSum {
 public:
  // A model, and the output of its last block.
  struct Decoded {
    const LanguageModel* model;
    Tensor x_BSD;
  };

  // A `reference` with a model adds to the KL.
  void add(const Tensor& labels_BS, const Decoded& scored, const Decoded& reference = {});
  Score mean() const;

 private:
  Score sum_;
};

// `on_progress` is told how many of the windows are done.
Score evaluate(const LanguageModel& model, const data::Corpus& corpus,
               std::span<const int64_t> windows, const LanguageModel* reference = nullptr,
               const std::function<void(int64_t)>& on_progress = {});

// The tokens that follow `prompt`, up to but without an end token. `on_token` gets each as soon as
// it is chosen, and returns whether to go on.
std::vector<int32_t> generate(const LanguageModel& model, const std::vector<int32_t>& prompt,
                              const Sampling& sampling,
                              const std::function<bool(int32_t)>& on_token = {});

}  // namespace switchyard::models
