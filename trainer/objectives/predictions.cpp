#include "trainer/objectives/predictions.h"

#include "kernels/loss.h"
#include "models/logit_chunks.h"

namespace switchyard::trainer {

CompiledHead::CompiledHead(models::LanguageModel& of, parallel::SequenceSplit over,
                           const compile::RegionOptions& options)
    : model(of),
      split(std::move(over)),
      loss("loss", &models::LanguageModel::loss, options),
      scores("log_probs", &models::LanguageModel::score, options),
      prediction_loss("prediction_loss", &models::LanguageModel::prediction_loss, options) {}

std::vector<compile::RegionReport> CompiledHead::reports() const {
  return compile::joined({loss.reports(), scores.reports(), prediction_loss.reports()});
}

FusedCrossEntropy Predictions::cross_entropy(const Tensor& labels_BS) const {
  require_whole_sequences(labels_BS);
  const auto share = [self = *this](const Tensor& counted_BS) {
    return self.head_.loss(self.head_.model, self.with_labels(counted_BS));
  };
  return {labels_BS, share};
}

FusedCrossEntropy Predictions::cross_entropy_after_next(const Tensor& labels_BS) const {
  TORCH_CHECK_VALUE(
      ahead_BsD_.defined(),
      "an objective that scores the prediction layer must say trains_prediction_layer()");
  require_whole_sequences(labels_BS);
  const auto share = [ahead = Predictions(head_, ahead_BsD_)](const Tensor& counted_BS) {
    return ahead.head_.prediction_loss(ahead.head_.model, ahead.with_labels(counted_BS));
  };
  return {labels_BS, share};
}

models::TokenScores Predictions::score(const Tensor& labels_BS) const {
  const models::TokenScores own = head_.scores(head_.model, with_labels(labels_BS));
  const parallel::Axis& context = head_.split.context;
  return {parallel::gather_chunks(own.log_probs_BS, context),
          parallel::gather_chunks(own.log_sums_BS, context)};
}

Tensor Predictions::map_logits(const Tensor& given_BS, const LogitMap& map) const {
  require_whole_sequences(given_BS);
  const models::Operands head = head_.model.whole_head(x_BsD_);
  const auto of_chunk = [map, w_VD = head.weight,
                         cap = model().config().logit_cap](const compile::Tensors& in) {
    const Tensor values_T =
        map(kernels::soft_capped(models::matmul({in[0], w_VD}).to(at::kFloat), cap), in[1]);
    TORCH_CHECK_VALUE(values_T.dim() == 1 && values_T.size(0) == in[0].size(0),
                      "map_logits() needs one value for each of ", in[0].size(0), " tokens, not ",
                      values_T.sizes());
    return values_T;
  };
  const Tensor values_T = at::cat(
      models::map_chunks({head.x, head_.split.own(given_BS).flatten(0, 1)},
                         kernels::head_chunk(head.weight.size(0), head.x.is_cpu()), of_chunk));
  return head_.split.gather(values_T.view({x_BsD_.size(0), x_BsD_.size(1)}));
}

Tensor Predictions::hidden_states() const { return head_.split.gather(x_BsD_); }

Predictions Predictions::with_hidden_states(const Tensor& x_BSD) const {
  require_whole_sequences(x_BSD);
  return {head_, head_.split.own(x_BSD).to(x_BsD_.scalar_type()).contiguous()};
}

void Predictions::require_whole_sequences(const Tensor& x_BS) const {
  const int64_t positions = x_BsD_.size(1) * num_ranks();
  TORCH_CHECK_VALUE(x_BS.dim() >= 2 && x_BS.size(0) == x_BsD_.size(0) && x_BS.size(1) == positions,
                    "an objective must pass ", x_BsD_.size(0), " whole sequences of ", positions,
                    " positions, not ", x_BS.sizes(), "; pad labels with data::kIgnoredLabel");
}

models::HeadInput Predictions::with_labels(const Tensor& labels_BS) const {
  require_whole_sequences(labels_BS);
  return {x_BsD_, parallel::own_chunks(labels_BS, head_.split.context)};
}

}  // namespace switchyard::trainer
