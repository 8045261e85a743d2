#include "trainer/trainer.h"

#include "base/error.h"
#include "base/log.h"
#include "models/hf/weight_writer.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;

// Replaces the tensors by what one call of `transfer` makes of them all, so that they cost one
// collective or one wait.
void transfer_together(std::initializer_list<Tensor*> tensors,
                       c10::function_ref<Tensor(const Tensor&)> transfer) {
  std::vector<Tensor> flat;
  flat.reserve(tensors.size());
  for (const Tensor* x : tensors) flat.push_back(x->flatten());
  const Tensor all = transfer(at::cat(flat));
  int64_t offset = 0;
  for (Tensor* x : tensors) {
    *x = all.narrow(0, offset, x->numel()).view(x->sizes());
    offset += x->numel();
  }
}

void sum_together(const parallel::Group& ranks, std::initializer_list<Tensor*> tensors) {
  transfer_together(tensors, [&](const Tensor& all) { return ranks.all_sum(all); });
}

void fetch_together(std::initializer_list<Tensor*> tensors) {
  transfer_together(tensors, [](const Tensor& all) { return all.cpu(); });
}

void check_finite(double value, const char* what, int64_t step) {
  if (std::isfinite(value)) return;
  if (step == 1) {
    throw JobError(
        fmt::format("the {} is {} at step 1, before any update, so the cause is in the starting "
                    "weights or the data, such as a sequence that starts with a token whose "
                    "embedding is zero, as pad_token_id's is",
                    what, std::abs(value)));
  }
  throw JobError(
      fmt::format("the {} is {} at step {}, so training stopped before that update; try a lower "
                  "optimizer.lr or more lr_scheduler.warmup_steps",
                  what, std::abs(value), step));
}

}  // namespace

Trainer::Trainer(const Inputs& inputs, parallel::Mesh mesh, bool fills_weights)
    : inputs_(inputs),
      job_(inputs.job),
      mesh_(std::move(mesh)),
      stages_(inputs, mesh_, fills_weights),
      optimizer_(stages_.model(), pieces(), mesh_, job_.optimizer, inputs.compute_dtype),
      feed_(inputs, inputs.train,
            data::SampleOrder(inputs.train.num_windows(), job_.data.shuffle, job_.debug.seed),
            mesh_.data),
      skipped_(job_.checkpoint.skipped()),
      doubles_(at::TensorOptions(at::kDouble).device(inputs.device)),
      vitals_{at::zeros({}, doubles_), at::zeros({}, doubles_), at::zeros({}, doubles_),
              at::ones({}, doubles_.dtype(at::kBool))} {}

void Trainer::start_step() {
  for (const auto& [first, last] : skipped_) {
    if (batches_done_ + 1 < first || batches_done_ >= last) continue;
    log::info("skipping batches {} to {}", batches_done_ + 1, last);
    batches_done_ = last;
  }
  start_step(feed_.take(batches_done_++));
}

void Trainer::start_step(const Microbatches& batches) {
  const int64_t step = ++steps_done_;
  // Global divisors make the losses independent of how the batch is split.
  counts_ = count(batches);
  const Tensor divisors_K = counts_.items_K.clamp_min(1);
  totals_ = stages_.run(batches, Counts{divisors_K.to(at::kFloat), counts_.tokens.to(at::kFloat)});

  // These are global, so every rank stops here or none does.
  Tensor squared_norm = stages_.weights().squared_norm_share();
  sum_together(mesh_.all, {&totals_.terms_K, &squared_norm, &totals_.dropped, &totals_.sums_LN});
  const bool has_experts = inputs_.config.num_experts > 0;
  if (has_experts) totals_.load_LE = mesh_.all.all_sum(totals_.load_LE);
  const Tensor norm = squared_norm.sqrt();
  note_vitals(stages_.terms().loss(totals_.terms_K.unbind(), divisors_K), norm);

  const double max_norm = job_.training.max_norm > 0 ? job_.training.max_norm : INFINITY;
  const Tensor clip = ((norm + 1e-6).reciprocal() * max_norm).clamp_max(1);
  // A scale of NaN makes the optimiser skip its update.
  optimizer_.update(learning_rate(step), at::where(vitals_.healthy, clip, NAN).to(at::kFloat));
  stages_.weights().note_rounded([&](const nn::NamedParameter& parameter) {
    return job_.optimizer.method(parameter) != OptimizerSettings::Method::kMuon;
  });
  if (has_experts)
    stages_.balancer().update(totals_.sums_LN / counts_.tokens, totals_.load_LE, vitals_.healthy);
}

void Trainer::note_vitals(const Tensor& loss, const Tensor& grad_norm) {
  const Tensor was_healthy = vitals_.healthy;
  vitals_.step = at::where(was_healthy, at::full_like(loss, steps_done_), vitals_.step);
  vitals_.loss = at::where(was_healthy, loss, vitals_.loss);
  vitals_.grad_norm = at::where(was_healthy, grad_norm, vitals_.grad_norm);
  vitals_.healthy = (vitals_.loss + vitals_.grad_norm).isfinite();
}

StepStats Trainer::finish_step() {
  Vitals vitals = vitals_;
  Counts counts = counts_;
  Totals totals = totals_;
  fetch_together({&vitals.step, &vitals.loss, &vitals.grad_norm, &counts.items_K, &counts.tokens,
                  &totals.terms_K, &totals.dropped, &totals.sums_LN});
  const auto step = vitals.step.item<int64_t>();
  StepStats stats{.step = step,
                  .loss = vitals.loss.item<double>(),
                  .grad_norm = vitals.grad_norm.item<double>(),
                  .lr = learning_rate(step),
                  .batch = batches_done_,
                  .terms = stages_.terms().means(totals.terms_K, counts.items_K).terms,
                  .load_LE = totals.load_LE.cpu()};
  check_finite(stats.loss, "loss", step);
  check_finite(stats.grad_norm, "gradient norm", step);
  if (inputs_.config.num_experts == 0) return stats;

  const auto [aux, z, own] =
      stages_.balancer().losses(totals.sums_LN, stats.load_LE, counts.tokens);
  stats.aux_loss = aux.item<double>();
  stats.z_loss = z.item<double>();
  stats.router_loss = own.item<double>();
  stats.means_LN = totals.sums_LN / counts.tokens.item<double>();
  stats.dropped = totals.dropped.item<double>() / stats.load_LE.sum().item<double>();
  return stats;
}

StepStats Trainer::step() {
  start_step();
  return finish_step();
}

StepStats Trainer::step(const Microbatches& batches) {
  start_step(batches);
  return finish_step();
}

double Trainer::learning_rate(int64_t step) const {
  return job_.optimizer.lr.value_or(0) * job_.lr_scheduler.factor(step, job_.training.steps);
}

// Of the whole global batch, in float64.
Counts Trainer::count(const Microbatches& batches) const {
  Counts counts{at::zeros({stages_.terms().size()}, doubles_), at::zeros({}, doubles_)};
  for (const data::Batch& batch : batches) {
    stages_.terms().add_counts(batch, counts.items_K);
    if (batch.is_token_BS.defined()) {
      counts.tokens += batch.is_token_BS.sum();
    } else {
      counts.tokens += batch.inputs_BS.numel();
    }
  }
  sum_together(mesh_.data, {&counts.items_K, &counts.tokens});
  return counts;
}

// Ranks that run out of windows go on with filler, since the others still need their experts.
Losses Trainer::validate() {
  TORCH_CHECK(inputs_.validation, "the job has no validation data");
  Feed feed(inputs_, *inputs_.validation, std::nullopt, mesh_.data);
  return mean_losses(feed.end(), std::bind_front(&Feed::take, &feed));
}

Losses Trainer::mean_losses(int64_t num_batches,
                            const std::function<Microbatches(int64_t)>& global_batch) {
  Tensor sums_K = at::zeros({stages_.terms().size()}, doubles_);
  Tensor counts_K = at::zeros_like(sums_K);
  for (int64_t i = 0; i < num_batches; ++i) {
    const Microbatches batches = global_batch(i);
    counts_K += count(batches).items_K;
    sums_K += stages_.run(batches, std::nullopt).terms_K;
  }
  sums_K = mesh_.all.all_sum(sums_K);
  fetch_together({&sums_K, &counts_K});
  return stages_.terms().means(sums_K, counts_K);
}

std::vector<nn::Piece> Trainer::saved_pieces() const {
  std::vector<nn::Piece> saved = pieces();
  if (job_.lora.is_on())
    std::erase_if(saved,
                  [](const auto& piece) { return models::is_of_base(*piece.parameter.slot); });
  return saved;
}

bool Trainer::weights_fit(at::ScalarType dtype) const {
  const Tensor misfits = at::zeros({}, doubles_.dtype(at::kLong));
  for (const nn::Piece& piece : saved_pieces()) {
    const auto [lowest, highest] = piece.values.aminmax();
    misfits.add_(~at::maximum(-lowest, highest).to(dtype).isfinite());
  }
  return !mesh_.all.all_sum(misfits).item<bool>();
}

void Trainer::require_finite_weights() const {
  if (!weights_fit(at::kFloat))
    throw JobError("the last update left weights that are not finite; try a lower optimizer.lr");
}

State Trainer::state() const {
  // The weights come first, so that an export reads only the start of each file.
  State all;
  for (const nn::Piece& piece : saved_pieces())
    all.push_back(HeldSlice::of(kWeights, piece, piece.values));
  optimizer_.list_state(all);
  if (const Tensor& bias_LE = expert_bias(); bias_LE.defined()) {
    all.push_back({Slice::whole(kExpertBias, bias_LE.sizes().vec()), bias_LE.view(-1),
                   mesh_.all.rank() == 0});
  }
  return all;
}

Progress Trainer::progress() const {
  return {steps_done_, batches_done_ * job_.training.global_batch_size};
}

void Trainer::go_on_from(const Progress& progress) {
  steps_done_ = progress.step;
  batches_done_ = progress.batches(job_.training.global_batch_size);
  optimizer_.set_steps(progress.step);
  stages_.weights().note_rounded([](const nn::NamedParameter&) { return false; });
}

at::ScalarType Trainer::save(const fs::path& file) {
  at::ScalarType dtype = inputs_.export_dtype;
  require_finite_weights();
  if (dtype != at::kFloat && !weights_fit(dtype)) {
    log::warn("some weights are too large for {}; saving them as float32",
              c10::getDtypeNames(dtype).first);
    dtype = at::kFloat;
  }
  models::save_weights(stages_.model(), pieces(), file, dtype, mesh_.all, inputs_.carried);
  return dtype;
}

models::Adapter Trainer::gather_adapter() {
  require_finite_weights();
  std::map<std::string, Tensor> tensors;
  models::gather_pieces(
      stages_.model(), saved_pieces(), &nn::Piece::values, mesh_.all,
      [&](const models::FileTensor& tensor, const Tensor& value) { tensors[tensor.name] = value; });
  return models::Adapter::of_trained(tensors, job_.lora.scale());
}

void Trainer::gather(Tensor nn::Piece::* field,
                     const std::function<void(const models::FileTensor&, const Tensor&)>& visit) {
  std::vector<nn::Piece> all = saved_pieces();
  for (nn::Piece& piece : all) {
    if (!(piece.*field).defined()) piece.*field = at::zeros(piece.values.sizes(), at::kFloat);
  }
  models::gather_pieces(stages_.model(), all, field, mesh_.all, visit);
}

}  // namespace switchyard::trainer
