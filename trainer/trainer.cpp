#include "trainer/trainer.h"

#include "base/error.h"
#include "base/log.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;

void check_finite(double value, const char* what, int64_t step) {
  if (std::isfinite(value)) return;
  throw JobError(
      fmt::format("the {} is {} at step {}, so training stopped before that update; try a lower "
                  "optimizer.lr or more lr_scheduler.warmup_steps",
                  what, std::abs(value), step));
}

}  // namespace

Trainer::Trainer(const Inputs& inputs, parallel::Mesh mesh)
    : inputs_(inputs),
      job_(inputs.job),
      mesh_(std::move(mesh)),
      stages_(inputs, mesh_, device_),
      optimizer_(pieces(), job_.optimizer),
      order_(inputs.train.num_windows(), job_.data.shuffle, job_.debug.seed) {}

StepStats Trainer::step() { return step(microbatches(inputs_.train, &order_, steps_done_)); }

StepStats Trainer::step(const Microbatches& batches) {
  const int64_t step = steps_done_ + 1;
  // Global divisors make the losses independent of how the batch is split.
  const double num_labels = count_labels(batches);
  const auto num_sequences = static_cast<double>(job_.training.global_batch_size);
  const Totals totals =
      stages_.run(batches, {{1 / num_labels, job_.moe.aux_loss_coeff.value_or(0) / num_sequences}});

  // These are global, so every rank stops here or none does.
  const Tensor sums = mesh_.all
                          .all_sum(at::stack({totals.loss, totals.aux_loss, totals.dropped,
                                              stages_.weights().squared_norm_share()}))
                          .cpu();
  const Tensor load_LE = mesh_.all.all_sum(totals.load_LE);
  const StepStats stats{
      .step = step,
      .loss = sums[0].item<double>() / num_labels,
      .aux_loss = sums[1].item<double>() / num_sequences,
      .grad_norm = std::sqrt(sums[3].item<double>()),
      .lr = job_.optimizer.lr.value_or(0) * job_.lr_scheduler.factor(step, job_.training.steps),
      .load_LE = load_LE,
      .dropped = sums[2].item<double>() / load_LE.sum().item<double>()};
  check_finite(stats.loss, "loss", step);
  check_finite(stats.grad_norm, "gradient norm", step);

  const double max_norm = job_.training.max_norm;
  optimizer_.update(stats.lr,
                    max_norm > 0 ? std::min(1.0, max_norm / (stats.grad_norm + 1e-6)) : 1.0);
  if (expert_bias().defined())
    models::balance_bias(expert_bias(), load_LE, job_.moe.load_balance_coeff.value_or(0));
  steps_done_ = step;
  return stats;
}

// This rank's part of one global batch, cut into passes. With no order, the windows come in turn.
Trainer::Microbatches Trainer::microbatches(const data::Corpus& corpus,
                                            const data::SampleOrder* order,
                                            int64_t global_batch) const {
  const int64_t share = job_.training.global_batch_size / mesh_.data.size();
  int64_t cursor = global_batch * job_.training.global_batch_size + mesh_.data.rank() * share;
  Microbatches batches(share / inputs_.microbatch_size);
  for (data::Batch& batch : batches) {
    std::vector<int64_t> windows(inputs_.microbatch_size);
    for (int64_t& window : windows) window = order ? order->window(cursor++) : cursor++;
    batch = corpus.batch(windows, device_);
  }
  return batches;
}

// Of the whole global batch.
double Trainer::count_labels(const Microbatches& batches) const {
  Tensor count = at::zeros({}, batches[0].labels_BS.options());
  for (const data::Batch& batch : batches) count += (batch.labels_BS != data::kIgnoredLabel).sum();
  return mesh_.data.all_sum(count).item<double>();
}

// Ranks that run out of windows go on with filler, since the others still need their experts.
double Trainer::validation_loss() {
  TORCH_CHECK(inputs_.validation, "the job has no validation data");
  const data::Corpus& corpus = *inputs_.validation;
  int64_t count = (corpus.num_windows() - 1) / job_.training.global_batch_size + 1;
  if (job_.validation.steps > 0) count = std::min(count, job_.validation.steps);
  return mean_loss(count, [&](int64_t i) { return microbatches(corpus, nullptr, i); });
}

double Trainer::mean_loss(int64_t count, const std::function<Microbatches(int64_t)>& global_batch) {
  Tensor loss = at::zeros({}, at::TensorOptions(at::kDouble).device(device_));
  double num_labels = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Microbatches batches = global_batch(i);
    num_labels += count_labels(batches);
    loss += stages_.run(batches, std::nullopt).loss;
  }
  return mesh_.all.all_sum(loss).item<double>() / num_labels;
}

at::ScalarType Trainer::save(const fs::path& file) {
  at::ScalarType dtype = inputs_.export_dtype;
  const auto is_finite_as = [&](at::ScalarType type) {
    const Tensor misfits = at::zeros({}, at::TensorOptions(at::kLong).device(device_));
    for (const nn::Piece& piece : pieces()) {
      const auto [lowest, highest] = piece.values.aminmax();
      misfits.add_(~at::maximum(-lowest, highest).to(type).isfinite());
    }
    return !mesh_.all.all_sum(misfits).item<bool>();
  };
  if (!is_finite_as(at::kFloat)) {
    throw JobError("the last update left weights that are not finite; try a lower optimizer.lr");
  }
  if (dtype != at::kFloat && !is_finite_as(dtype)) {
    log::warn("some weights are too large for {}; saving them as float32",
              c10::getDtypeNames(dtype).first);
    dtype = at::kFloat;
  }
  models::save_weights(stages_.model(), pieces(), file, dtype, mesh_.all);
  return dtype;
}

void Trainer::gather(Tensor nn::Piece::* field,
                     const std::function<void(const models::FileTensor&, const Tensor&)>& visit) {
  models::gather_pieces(stages_.model(), pieces(), field, mesh_.all, visit);
}

}  // namespace switchyard::trainer
