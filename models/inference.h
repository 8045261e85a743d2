// Evaluation and generation, on one process.
#pragma once

#include <span>

#include "data/corpus.h"
#include "models/language_model.h"

namespace switchyard::models {

// Means per scored token, in nats.
struct Score {
  int64_t tokens = 0;
  double loss = 0;
  std::optional<double> kl;  // KL(reference || model)

  double perplexity() const { return std::exp(loss); }
  Json to_json() const;
};

Score evaluate(const LanguageModel& model, const data::Corpus& corpus,
               std::span<const int64_t> windows, const LanguageModel* reference = nullptr);

struct Sampling {
  int64_t max_new_tokens = 128;
  double temperature = 0;  // 0 takes the likeliest token.
  int64_t seed = 0;
};

// The tokens that follow `prompt`, up to but without an end token. Every step runs the whole
// context again, cut to the model's max_position_embeddings.
std::vector<int32_t> generate(const LanguageModel& model, std::vector<int32_t> prompt,
                              const Sampling& sampling);

}  // namespace switchyard::models
