#include "models/inference.h"

namespace switchyard::models {
namespace {

Tensor log_probabilities(const LanguageModel& model, const data::Batch& batch) {
  BlockRunner runner(model.config());
  const Tensor x_BSD = model.decode(batch.inputs_BS, runner, batch.positions_BS).x_BSD;
  return model.logits(x_BSD).log_softmax(-1, at::kFloat);
}

Tensor next_logits(const LanguageModel& model, const std::vector<int32_t>& ids, KvCache& cache) {
  constexpr int64_t kMaxTokens = 2048;  // At once, which bounds the memory that a prompt takes.
  const Tensor ids_BS = at::tensor(ids, at::kInt).to(model.device(), at::kLong).unsqueeze(0);
  Tensor x_BSD;
  for (const Tensor& part : ids_BS.split(kMaxTokens, 1)) x_BSD = model.extend(part, cache);
  return model.logits(x_BSD.select(1, -1)).flatten();
}

}  // namespace

Json Score::to_json() const {
  Json json = {{"tokens", tokens}, {"loss", loss}, {"perplexity", perplexity()}};
  if (kl) json["kl"] = *kl;
  return json;
}

Score evaluate(const LanguageModel& model, const data::Corpus& corpus,
               std::span<const int64_t> windows, const LanguageModel* reference,
               const std::function<void(int64_t)>& on_progress) {
  const at::NoGradGuard no_grad;
  constexpr int64_t kMaxTokens = 4096;
  constexpr int64_t kMaxLogits = 1 << 26;
  const int64_t tokens_per_batch = std::min(kMaxTokens, kMaxLogits / model.config().vocab_size);
  const size_t batch_size = std::max<int64_t>(tokens_per_batch / corpus.seq_len(), 1);
  double loss = 0;
  double kl = 0;
  int64_t tokens = 0;
  for (size_t start = 0; start < windows.size(); start += batch_size) {
    const auto part = windows.subspan(start, std::min(batch_size, windows.size() - start));
    const data::Batch batch = corpus.batch(part, model.device());
    const Tensor log_q_BSV = log_probabilities(model, batch);
    const Tensor ignored_BS = batch.labels_BS == data::kIgnoredLabel;
    const auto total = [&](const Tensor& x_BS) {
      return x_BS.masked_fill(ignored_BS, 0).sum(at::kDouble).item<double>();
    };
    tokens += (~ignored_BS).sum().item<int64_t>();
    loss -= total(log_q_BSV.gather(2, batch.labels_BS.clamp_min(0).unsqueeze(2)).squeeze(2));
    if (reference != nullptr) {
      const Tensor log_p_BSV = log_probabilities(*reference, batch);
      kl += total((log_p_BSV.exp() * (log_p_BSV - log_q_BSV)).sum(-1));
    }
    if (on_progress) on_progress(static_cast<int64_t>(start + part.size()));
  }
  Score score{.tokens = tokens};
  score.loss = loss / static_cast<double>(score.tokens);
  if (reference != nullptr) score.kl = kl / static_cast<double>(score.tokens);
  return score;
}

std::vector<int32_t> generate(const LanguageModel& model, const std::vector<int32_t>& prompt,
                              const Sampling& sampling,
                              const std::function<bool(int32_t)>& on_token) {
  const at::NoGradGuard no_grad;
  KvCache cache(model.config());
  std::vector<int32_t> unseen = prompt;
  Sampler sample(sampling);
  std::vector<int32_t> continuation;
  while (std::ssize(continuation) < sampling.max_new_tokens) {
    const int32_t next = sample(next_logits(model, unseen, cache));
    if (std::ranges::count(model.config().end_tokens, next) > 0 ||
        std::ranges::count(sampling.end_tokens, next) > 0)
      break;
    unseen = {next};
    continuation.push_back(next);
    if (on_token && !on_token(next)) break;
  }
  return continuation;
}

}  // namespace switchyard::models
