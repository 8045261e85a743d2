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
