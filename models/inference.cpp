#include "models/inference.h"

#include "kernels/unrecorded.h"
#include "models/logit_chunks.h"

namespace switchyard::models {
namespace {

Tensor logits_at(const ScoreSum::Decoded& decoded, const Tensor& tokens_T) {
  const Tensor x_TD = decoded.x_BSD.flatten(0, 1).index_select(0, tokens_T);
  return decoded.model->logits(x_TD.unsqueeze(0)).squeeze(0);
}

Tensor to_log_probabilities(const Tensor& logits_TV) {
  return logits_TV.log_softmax(1, at::kFloat);
}

ScoreSum::Decoded decode_batch(const LanguageModel* model, const data::Batch& batch) {
  if (model == nullptr) return {};
  BlockRunner runner(model->config());
  return {model, model->decode(batch.inputs_BS, runner, batch.positions_BS).x_BSD};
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

void ScoreSum::add(const Tensor& labels_BS, const Decoded& scored, const Decoded& reference) {
  const at::NoGradGuard no_grad;
  constexpr int64_t kMaxLogits = 1 << 24;
  const int64_t chunk = std::max<int64_t>(kMaxLogits / scored.model->config().vocab_size, 1);
  const Tensor labels_T = labels_BS.flatten();
  const Tensor scored_T = (labels_T != data::kIgnoredLabel).nonzero().flatten();
  const auto add_loss = [&](const Tensor& log_probs_T) {
    sum_.loss -= log_probs_T.sum(at::kDouble).item<double>();
  };
  for (int64_t first = 0; first < scored_T.numel(); first += chunk) {
    const Tensor tokens_T = scored_T.slice(0, first, first + chunk);
    const Tensor labels_T1 = labels_T.index_select(0, tokens_T).unsqueeze(1);
    Tensor logits_TV = logits_at(scored, tokens_T);
    if (reference.model == nullptr && kernels::unrecorded::suits({logits_TV})) {
      const Tensor log_sums_T = kernels::unrecorded::log_sum_exp(logits_TV);
      add_loss(logits_TV.gather(1, labels_T1).flatten() - log_sums_T);
      continue;
    }
    const Tensor log_q_TV = to_log_probabilities(std::exchange(logits_TV, {}));
    add_loss(log_q_TV.gather(1, labels_T1));
    if (reference.model == nullptr) continue;
    const Tensor log_p_TV = to_log_probabilities(logits_at(reference, tokens_T));
    const Tensor kl_T = kl_summands(log_p_TV, log_q_TV).sum(1);
    sum_.kl = sum_.kl.value_or(0) + kl_T.sum(at::kDouble).item<double>();
  }
  sum_.tokens += scored_T.numel();
}

Score ScoreSum::mean() const {
  const auto count = static_cast<double>(sum_.tokens);
  return {sum_.tokens, sum_.loss / count, sum_.kl ? std::optional(*sum_.kl / count) : std::nullopt};
}

Score evaluate(const LanguageModel& model, const data::Corpus& corpus,
               std::span<const int64_t> windows, const LanguageModel* reference,
               const std::function<void(int64_t)>& on_progress) {
  const at::NoGradGuard no_grad;
  constexpr int64_t kTokensPerBatch = 2048;
  const size_t batch_size = std::max<int64_t>(kTokensPerBatch / corpus.seq_len(), 1);
  ScoreSum sum;
  for (size_t start = 0; start < windows.size(); start += batch_size) {
    const auto part = windows.subspan(start, std::min(batch_size, windows.size() - start));
    const data::Batch batch = corpus.batch(part, model.device());
    sum.add(batch.labels_BS, decode_batch(&model, batch), decode_batch(reference, batch));
    if (on_progress) on_progress(static_cast<int64_t>(start + part.size()));
  }
  return sum.mean();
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
