#include "models/sampling.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/error.h"
#include "kernels/unrecorded.h"

namespace switchyard::models {
namespace {

using at::Tensor;

// Settings of transformers that we do not implement, each with the value at which it does nothing.
constexpr const char* kNeutralSettings = R"({
  "bad_words_ids": [], "begin_suppress_tokens": [], "epsilon_cutoff": 0, "eta_cutoff": 0,
  "exponential_decay_length_penalty": null, "forced_bos_token_id": null,
  "forced_eos_token_id": null, "guidance_scale": 1, "min_length": 0, "min_new_tokens": 0,
  "min_p": 0, "no_repeat_ngram_size": 0, "num_beams": 1, "penalty_alpha": 0,
  "repetition_penalty": 1, "sequence_bias": [], "stop_strings": [], "suppress_tokens": [],
  "top_h": null, "typical_p": 1})";

Tensor keep_top_k(const Tensor& scores_V, int64_t count) {
  if (count == 0 || count >= scores_V.size(0)) return scores_V;
  return scores_V.masked_fill(scores_V < std::get<0>(scores_V.topk(count))[-1], -INFINITY);
}

Tensor keep_top_p(const Tensor& chances_V, double mass) {
  if (mass == 1) return chances_V;
  // The tokens below this bound add up to less than 1 - mass, so they need no sorting.
  const double bound = 0.5 * (1 - mass) / static_cast<double>(chances_V.size(0));
  const auto [sorted, tokens] = chances_V.topk((chances_V >= bound).sum().item<int64_t>());
  const Tensor kept = sorted * (sorted.cumsum(0) - sorted < mass);
  return at::zeros_like(chances_V).scatter_(0, tokens, kept / kept.sum());
}

}  // namespace

Tensor probabilities(const Tensor& logits_V, const Sampling& sampling) {
  const Tensor scores_V = (logits_V - logits_V.max()) / sampling.temperature;
  return keep_top_p(keep_top_k(scores_V, sampling.top_k).softmax(0), sampling.top_p);
}

Sampler::Sampler(Sampling sampling)
    : sampling_(std::move(sampling)),
      generator_(at::make_generator<at::CPUGeneratorImpl>(sampling_.seed)) {}

int32_t Sampler::operator()(const Tensor& logits_V) {
  const Tensor host_V = logits_V.cpu();
  const std::optional<int64_t> likeliest = kernels::unrecorded::find_largest(host_V);
  TORCH_CHECK(likeliest, "the model's logits are not finite");
  if (sampling_.temperature == 0) return static_cast<int32_t>(*likeliest);
  // One draw on the running sum, where at::multinomial makes one for each token. The draw is above
  // 0, so the first sum that reaches it is that of a token with a chance.
  const Tensor sums_V = probabilities(host_V.to(at::kDouble), sampling_).cumsum(0);
  const Tensor draw = (1 - at::rand({1}, generator_, at::kDouble)) * sums_V[-1];
  return at::searchsorted(sums_V, draw).item<int32_t>();
}

GenerationConfig::GenerationConfig(const nlohmann::json& file, int64_t vocab_size) {
  const auto given = [&](const std::string& key) { return file.value(key, nlohmann::json()); };
  for (const nlohmann::json& id : given("eos_token_id")) {
    require(id.is_number_integer() && id >= 0 && id < vocab_size,
            "generation_config.json: eos_token_id = {} must be a token below vocab_size = {}, or a "
            "list of them",
            given("eos_token_id").dump(), vocab_size);
    end_tokens.push_back(id);
  }
  if (given("do_sample") == true) {
    const auto number = [&](const char* key, const nlohmann::json& in_transformers) {
      return (given(key).is_number() ? given(key) : in_transformers).dump();
    };
    sampling_flags = fmt::format("--temperature {} --top-k {} --top-p {}", number("temperature", 1),
                                 number("top_k", 50), number("top_p", 1));
  }
  const nlohmann::json neutral = nlohmann::json::parse(kNeutralSettings);
  for (const auto& [key, value] : neutral.items()) {
    if (!given(key).is_null() && given(key) != value)
      unsupported.push_back(fmt::format("{} = {}", key, given(key).dump()));
  }
}

}  // namespace switchyard::models
