#include "trainer/trainer.h"

#include "base/error.h"
#include "base/log.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;

Tensor count_labels(const std::vector<data::Batch>& batches) {
  Tensor count = at::zeros({}, batches[0].labels_BS.options());
  for (const data::Batch& batch : batches) count += (batch.labels_BS != data::kIgnoredLabel).sum();
  return count;
}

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
      model_(inputs.config),
      runner_(inputs.config),
      loss_("loss", &models::LanguageModel::loss, job_.compile.region_options("loss")),
      buffers_(parallelize()),
      gradients_(buffers_, mesh_),
      optimizer_(buffers_, job_.optimizer),
      order_(inputs.train.num_windows(), job_.data.shuffle, job_.debug.seed) {
  if (inputs.weights) {
    inputs.weights->load_into(model_, mesh_.expert);
  } else {
    models::initialize_weights(model_, job_.debug.seed, mesh_.expert);
  }
}

// Everything that changes how the model runs, in the order it applies.
std::vector<nn::FlatBuffer> Trainer::parallelize() {
  parallel::shard_experts(model_, mesh_.expert);
  runner_.dispatcher = parallel::TokenDispatcher(inputs_.config.num_experts, mesh_.expert);

  runner_.checkpoint_every = job_.activation_checkpoint.every_nth_block();

  compile::RegionOptions options = job_.compile.region_options("model");
  options.recompute = job_.activation_checkpoint.within_regions();
  runner_.regions = models::BlockRegions(options);
  runner_.mark_routed_tokens = job_.compile.mark_routed_tokens;

  return parallel::allocate_flat_buffers(model_, at::TensorOptions(at::kFloat).device(device_));
}

StepStats Trainer::step() {
  const int64_t step = steps_done_ + 1;
  const std::vector<data::Batch> batches = local_batches(inputs_.train, &order_, steps_done_);
  // A global divisor makes the loss independent of how the batch is split.
  const auto num_labels = mesh_.data.all_sum(count_labels(batches)).item<double>();
  gradients_.zero();
  const Totals totals = forward_backward(batches, num_labels);
  gradients_.finish();

  // These are global, so every rank stops here or none does.
  const Tensor sums =
      mesh_.data.all_sum(at::stack({totals.loss, totals.aux_loss, gradients_.squared_norm_share()}))
          .cpu();
  const StepStats stats{
      .step = step,
      .loss = sums[0].item<double>() / num_labels,
      .aux_loss = sums[1].item<double>() / static_cast<double>(job_.training.global_batch_size),
      .grad_norm = std::sqrt(sums[2].item<double>()),
      .lr = job_.optimizer.lr.value_or(0) * job_.lr_scheduler.factor(step, job_.training.steps),
      .load_LE = mesh_.data.all_sum(totals.load_LE)};
  check_finite(stats.loss, "loss", step);
  check_finite(stats.grad_norm, "gradient norm", step);

  const double max_norm = job_.training.max_norm;
  optimizer_.update(stats.lr,
                    max_norm > 0 ? std::min(1.0, max_norm / (stats.grad_norm + 1e-6)) : 1.0);
  steps_done_ = step;
  return stats;
}

// This rank's part of one global batch, cut into passes. With no order, the windows come in turn.
std::vector<data::Batch> Trainer::local_batches(const data::Corpus& corpus,
                                                const data::SampleOrder* order,
                                                int64_t global_batch) const {
  const int64_t share = job_.training.global_batch_size / mesh_.data.size();
  int64_t cursor = global_batch * job_.training.global_batch_size + mesh_.data.rank() * share;
  std::vector<data::Batch> batches(share / inputs_.local_batch_size);
  for (data::Batch& batch : batches) {
    std::vector<int64_t> windows(inputs_.local_batch_size);
    for (int64_t& window : windows) window = order ? order->window(cursor++) : cursor++;
    batch = corpus.batch(windows, device_);
  }
  return batches;
}

Trainer::Totals Trainer::forward_backward(const std::vector<data::Batch>& batches,
                                          double num_labels) {
  const double aux_weight =
      job_.moe.aux_loss_coeff.value_or(0) / static_cast<double>(job_.training.global_batch_size);
  const auto wide = at::TensorOptions(at::kDouble).device(device_);
  Totals totals{
      at::zeros({}, wide), at::zeros({}, wide),
      at::zeros({inputs_.config.num_layers, inputs_.config.num_experts}, wide.dtype(at::kLong))};
  for (const data::Batch& batch : batches) {
    const models::Decoded decoded = model_.decode(batch.inputs_BS, runner_);
    const Tensor loss = loss_(model_, {decoded.x_BSD, batch.labels_BS})[0];
    if (&batch == &batches.back()) gradients_.expect_last_backward();
    (loss / num_labels + decoded.aux_loss * aux_weight).backward();
    totals.loss += loss.detach();
    totals.aux_loss += decoded.aux_loss.detach();
    totals.load_LE += decoded.load_LE;
  }
  return totals;
}

// Ranks that run out of windows go on with filler, since the others still need their experts.
double Trainer::validation_loss() {
  TORCH_CHECK(inputs_.validation, "the job has no validation data");
  const data::Corpus& corpus = *inputs_.validation;
  const at::NoGradGuard no_grad;
  int64_t count = (corpus.num_windows() - 1) / job_.training.global_batch_size + 1;
  if (job_.validation.steps > 0) count = std::min(count, job_.validation.steps);
  const Tensor sums = at::zeros({2}, at::TensorOptions(at::kDouble).device(device_));
  for (int64_t i = 0; i < count; ++i) {
    const std::vector<data::Batch> batches = local_batches(corpus, nullptr, i);
    for (const auto& [inputs_BS, labels_BS] : batches) {
      sums[0] += loss_(model_, {model_.decode(inputs_BS, runner_).x_BSD, labels_BS})[0];
    }
    sums[1] += count_labels(batches);
  }
  mesh_.data.all_sum(sums);
  return (sums[0] / sums[1]).item<double>();
}

at::ScalarType Trainer::save(const fs::path& file) {
  at::ScalarType dtype = inputs_.export_dtype;
  const auto is_finite_as = [&](at::ScalarType type) {
    const Tensor misfits = at::zeros({}, at::TensorOptions(at::kLong).device(device_));
    for (const nn::FlatBuffer& buffer : buffers_) {
      const auto [lowest, highest] = buffer.values().aminmax();
      misfits.add_(~at::maximum(-lowest, highest).to(type).isfinite());
    }
    return !mesh_.data.all_sum(misfits).item<bool>();
  };
  if (!is_finite_as(at::kFloat)) {
    throw JobError("the last update left weights that are not finite; try a lower optimizer.lr");
  }
  if (dtype != at::kFloat && !is_finite_as(dtype)) {
    log::warn("some weights are too large for {}; saving them as float32",
              c10::getDtypeNames(dtype).first);
    dtype = at::kFloat;
  }
  if (mesh_.expert_replicas.rank() == 0) models::save_weights(model_, file, dtype, mesh_.expert);
  return dtype;
}

std::vector<compile::RegionReport> Trainer::reports() const {
  std::vector<compile::RegionReport> all = runner_.regions.reports();
  std::ranges::move(loss_.reports(), std::back_inserter(all));
  return all;
}

}  // namespace switchyard::trainer
