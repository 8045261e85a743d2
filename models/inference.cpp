#include "models/inference.h"

#include <ATen/CPUGeneratorImpl.h>

namespace switchyard::models {
namespace {

Tensor log_probabilities(const LanguageModel& model, const Tensor& ids_BS) {
  BlockRunner runner(model.config());
  return model.logits(model.decode(ids_BS, runner).x_BSD).log_softmax(-1, at::kFloat);
}

double total(const Tensor& x) { return x.sum(at::kDouble).item<double>(); }

}  // namespace

Json Score::to_json() const {
  Json json = {{"tokens", tokens}, {"loss", loss}, {"perplexity", perplexity()}};
  if (kl) json["kl"] = *kl;
  return json;
}

Score evaluate(const LanguageModel& model, const data::Corpus& corpus,
               std::span<const int64_t> windows, const LanguageModel* reference) {
  const at::NoGradGuard no_grad;
  constexpr int64_t kMaxTokens = 4096;
  constexpr int64_t kMaxLogits = 1 << 26;
  const int64_t tokens_per_batch = std::min(kMaxTokens, kMaxLogits / model.config().vocab_size);
  const size_t batch_size = std::max<int64_t>(tokens_per_batch / corpus.seq_len(), 1);
  double loss = 0;
  double kl = 0;
  for (size_t start = 0; start < windows.size(); start += batch_size) {
    const auto part = windows.subspan(start, std::min(batch_size, windows.size() - start));
    const auto [inputs_BS, labels_BS, positions_BS] = corpus.batch(part, model.device());
    const Tensor log_q_BSV = log_probabilities(model, inputs_BS);
    loss -= total(log_q_BSV.gather(2, labels_BS.unsqueeze(2)));
    if (reference == nullptr) continue;
    const Tensor log_p_BSV = log_probabilities(*reference, inputs_BS);
    kl += total((log_p_BSV.exp() * (log_p_BSV - log_q_BSV)).sum(-1));
  }
  Score score{.tokens = std::ssize(windows) * corpus.seq_len()};
  score.loss = loss / static_cast<double>(score.tokens);
  if (reference != nullptr) score.kl = kl / static_cast<double>(score.tokens);
  return score;
}

std::vector<int32_t> generate(const LanguageModel& model, std::vector<int32_t> prompt,
                              const Sampling& sampling) {
  const at::NoGradGuard no_grad;
  const ModelConfig& config = model.config();
  const auto generator = at::make_generator<at::CPUGeneratorImpl>(sampling.seed);
  BlockRunner runner(config);
  std::vector<int32_t> continuation;
  while (std::ssize(continuation) < sampling.max_new_tokens) {
    const Tensor ids_S = at::tensor(prompt, at::kInt).slice(0, -config.max_positions);
    const Tensor x_BSD =
        model.decode(ids_S.to(model.device(), at::kLong).unsqueeze(0), runner).x_BSD;
    const Tensor logits_V = model.logits(x_BSD.select(1, -1)).flatten().to(at::kCPU, at::kDouble);
    const Tensor choice = sampling.temperature == 0
                              ? logits_V.argmax()
                              : ((logits_V - logits_V.max()) / sampling.temperature)
                                    .softmax(0)
                                    .multinomial(1, false, generator);
    const auto next = choice.item<int32_t>();
    if (std::ranges::count(config.end_tokens, next) > 0) break;
    prompt.push_back(next);
    continuation.push_back(next);
  }
  return continuation;
}

}  // namespace switchyard::models
