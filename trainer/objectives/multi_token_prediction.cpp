#include "trainer/objectives/multi_token_prediction.h"

#include "base/error.h"
#include "kernels/gpu/pinned.h"

namespace switchyard::trainer {
namespace {

// Each position has the next one's label, unless its sequence or its isolated document ends there.
Tensor labels_after_next(const data::Batch& batch) {
  Tensor labels_BS = batch.labels_BS;
  if (batch.positions_BS.defined()) {
    const Tensor starts_BS = kernels::queue_copy(batch.positions_BS == 0, labels_BS.device());
    labels_BS = labels_BS.masked_fill(starts_BS, data::kIgnoredLabel);
  }
  return at::constant_pad_nd(labels_BS, {-1, 1}, data::kIgnoredLabel);
}

}  // namespace

void MultiTokenPrediction::declare(Options& options) {
  options
      .add(
          "loss_coeff", loss_coeff_,
          "Weight of the prediction layer's cross-entropy; 0 carries that layer through untrained.")
      .at_least(0);
}

void MultiTokenPrediction::check(const Inputs& /*inputs*/) const {
  require(loss_coeff_ > 0, "training.objective = mtp needs an mtp.loss_coeff above 0, such as 0.1");
}

std::vector<Term> MultiTokenPrediction::terms() const {
  const auto over = [](const data::Batch& batch) {
    return labels_after_next(batch) != data::kIgnoredLabel;
  };
  return {{CrossEntropy::kTerm}, {kTerm, loss_coeff_, over}};
}

TermValues MultiTokenPrediction::evaluate(const Predictions& predictions,
                                          const data::Batch& batch) const {
  return {{CrossEntropy::kTerm, predictions.cross_entropy(batch.labels_BS)},
          {kTerm, predictions.cross_entropy_after_next(labels_after_next(batch))}};
}

}  // namespace switchyard::trainer
