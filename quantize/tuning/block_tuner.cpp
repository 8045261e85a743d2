#include "quantize/tuning/block_tuner.h"

#include "base/hash.h"
#include "base/progress.h"
#include "data/sample_order.h"
#include "models/logit_chunks.h"
#include "quantize/tuning/closed_forms.h"

namespace switchyard::quantize {
namespace {

constexpr int64_t kIterationsPerCheck = 10;
constexpr double kOutlierShare = 0.001;

bool needs_input_ranges(const Layout& layout) {
  return std::ranges::any_of(layout.schemes,
                             [](const auto& each) { return each.second.has_input_scale(); });
}

// What follows a block reads it through a norm. Without this, the few tokens with huge activations
// would decide everything.
Tensor token_weights(const Tensor& target_BSD) {
  return (target_BSD.square().mean(-1, true) + 1e-12).rsqrt();
}

std::vector<int64_t> as_vector(const Tensor& x) {
  const Tensor host = x.cpu().contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

}  // namespace

BlockTuner::BlockTuner(const Task& task)
    : task_(task),
      batches_(std::ssize(task.calibration.tuning_windows) / task.calibration.batch_size),
      quantizers_(task.layout, {.region = {.enable = task.plan.compile}}),
      teacher_(task.layout, task.plan.seqlen, task.partial_options("float.", false)),
      student_(task.layout, task.plan.seqlen, task.partial_options("", true)),
      borrowed_("borrowed_tokens", &models::Experts::run, {.enable = task.plan.compile}) {
  const bool finds_ranges = needs_input_ranges(task.layout);
  if (task.plan.searches || finds_ranges) statistics_.emplace(teacher_.model(), finds_ranges);
}

void BlockTuner::Best::consider(const WeightSet& weights, Verdict its_verdict) {
  if (!std::isnan(verdict.error) && !(its_verdict.error < verdict.error)) return;
  verdict = std::move(its_verdict);
  snapshot = weights.snapshot();
}

Outcome BlockTuner::tune(int64_t part) {
  const at::NoGradGuard no_grad;
  const Tensors floats = teacher_.read(part, task_.floats);
  nn::ScopedBinding binding;
  teacher_.bind(binding, part, floats);
  student_.bind(binding, part, floats);
  const auto [load_E, inputs] = advance_teacher(part);
  student_.set_input_ranges(inputs.ranges);

  WeightSet weights(task_.layout, quantizers_, student_, part, floats);
  Outcome outcome{.report = Json::object()};
  Tensor reached_E = load_E;
  if (part == kEmbeddingPart) {
    if (task_.plan.searches) weights.search({});
    outcome.state = weights.ranges();
    const Tensors values = weights.values();
    advance_students(part, values, values);
  } else {
    Best best = choose_start(part, weights, inputs.importance, outcome);
    if (tunes() && !weights.is_all_float())
      improve(part, weights, borrow(part, load_E, outcome.report), best);
    outcome.report["loss"] = best.verdict.error;
    quantized_.judging_BSD.copy_(best.verdict.output_BSD);
    if (tunes()) {
      reached_E = advance_student(part, weights.values(), task_.calibration.tuning_windows,
                                  quantized_.tuning_NSD);
    }
  }
  outcome.report["tokens_per_expert"] =
      reached_E.defined() ? as_vector(reached_E) : std::vector<int64_t>();
  outcome.weights = weights.results(inputs.ranges);
  if (task_.calibration.model_iters > 0) outcome.state.merge(weights.state());
  return outcome;
}

void BlockTuner::pass(int64_t part, const Store& store) {
  const at::NoGradGuard no_grad;
  nn::ScopedBinding binding;
  teacher_.bind(binding, part, teacher_.read(part, task_.floats));
  advance_teacher(part);
  student_.set_input_ranges(store.input_ranges(task_.layout));
  const auto read = [&](const QuantizedReader& rounded) {
    return student_.read(part, task_.with_rounded(rounded));
  };
  advance_students(part, read(store.reader(task_.layout)),
                   tunes() ? read(rounded_without_tuning(task_, store)) : Tensors());
}

BlockTuner::Best BlockTuner::choose_start(int64_t part, WeightSet& weights,
                                          const NamedTensors& importance, Outcome& outcome) {
  Best start;
  Best untuned;
  const auto consider = [&] {
    const Tensors values = weights.values();
    start.consider(weights, judge(part, values, quantized_.judging_BSD));
    if (tunes()) untuned.consider(weights, judge(part, values, untuned_BSD_));
  };
  consider();
  outcome.report["rtn_loss"] = start.verdict.error;
  if (task_.plan.searches) {
    weights.search(importance);
    consider();
  }
  outcome.report["start_loss"] = start.verdict.error;
  weights.restore((tunes() ? untuned : start).snapshot);
  outcome.state = weights.ranges();
  if (tunes()) {
    untuned_BSD_.copy_(untuned.verdict.output_BSD);
    weights.restore(start.snapshot);
  }
  return start;
}

void BlockTuner::improve(int64_t part, const WeightSet& weights,
                         const std::optional<BorrowedTokens>& borrowed, Best& best) {
  const int64_t iters = task_.plan.iters;
  const int64_t batches_per_step = std::min(task_.plan.gradient_accumulate_steps, batches_);
  Progress progress("tuning", iters, "iterations");
  for (int64_t done = 0; done < iters;) {
    for (int64_t i = 0; i < batches_per_step; ++i)
      add_gradients(part, weights, borrowed, done * batches_per_step + i);
    step(weights, done++);
    if (done % kIterationsPerCheck == 0 || done == iters)
      best.consider(weights, judge(part, weights.values(), quantized_.judging_BSD));
    progress.set(done);
  }
  weights.restore(best.snapshot);
}

std::pair<Tensor, InputStatistics::Gathered> BlockTuner::advance_teacher(int64_t part) {
  const Calibration& data = task_.calibration;
  advance(teacher_, part, data.judging_windows, float_.judging_BSD);
  if (statistics_) statistics_->start();  // Nothing may be fitted to the judging windows.
  const Tensor load_E = advance(teacher_, part, data.tuning_windows, float_.tuning_NSD);
  return {load_E, statistics_ ? statistics_->take(task_.ranks, task_.shares_experts())
                              : InputStatistics::Gathered()};
}

Tensor BlockTuner::advance_student(int64_t part, const Tensors& values,
                                   std::span<const int64_t> windows, Tensor& x_NSD) {
  nn::ScopedBinding binding;
  student_.bind(binding, part, values);
  return advance(student_, part, windows, x_NSD);
}

void BlockTuner::advance_students(int64_t part, const Tensors& values,
                                  const Tensors& untuned_values) {
  const Calibration& data = task_.calibration;
  advance_student(part, values, data.judging_windows, quantized_.judging_BSD);
  if (!tunes()) return;
  advance_student(part, values, data.tuning_windows, quantized_.tuning_NSD);
  advance_student(part, untuned_values, data.judging_windows, untuned_BSD_);
}

Tensor BlockTuner::advance(PartialModel& partial, int64_t part, std::span<const int64_t> windows,
                           Tensor& x_NSD) const {
  if (part == kEmbeddingPart) {
    const size_t size = task_.calibration.batch_size;
    const at::Device home = task_.plan.offloads_activations ? at::kCPU : task_.device;
    Tensors batches;
    for (size_t first = 0; first < windows.size(); first += size)
      batches.push_back(partial.embed(task_.own_ids(windows.subspan(first, size))).to(home));
    x_NSD = at::cat(batches);
    return {};
  }
  if (part == partial.head_part()) {
    // The logits are too many to keep, and are formed here only for the statistics.
    const int64_t chunk = models::tokens_per_logit_chunk(task_.layout.config);
    if (!statistics_ || &partial != &teacher_) return {};
    for (const Tensor& x : x_NSD.flatten(0, 1).unsqueeze(0).split(chunk, 1))
      partial.model().logits(x.to(task_.device));
    return {};
  }
  Tensor load_E;
  for (const Tensor& x_BSD : x_NSD.split(task_.own_batch_size())) {
    const models::BlockOutput out = partial.run(part, x_BSD.to(task_.device));
    x_BSD.copy_(out.x_BSD);
    load_E = load_E.defined() ? load_E + out.load_E : out.load_E;
  }
  return load_E.defined() ? task_.ranks.all_sum(load_E.clone()) : Tensor();
}

int64_t BlockTuner::min_expert_tokens() const {
  const models::ModelConfig& config = task_.layout.config;
  const int64_t tokens = std::ssize(task_.calibration.tuning_windows) * task_.plan.seqlen;
  return task_.plan.min_expert_tokens.value_or(
      std::max<int64_t>(tokens * config.top_k / config.num_experts / 4, 1));
}

std::optional<BorrowedTokens> BlockTuner::borrow(int64_t layer, const Tensor& load_E,
                                                 Json& report) {
  if (!load_E.defined()) return std::nullopt;
  const Tensor lack_E = (min_expert_tokens() - load_E.cpu()).clamp_min(0);
  const Tensor got_E = at::zeros_like(lack_E);
  std::optional<BorrowedTokens> borrowed;
  // A borrowed token is the router's input, which experts with their own norm do not take.
  if (task_.layout.config.layers[layer].norms.experts_input.empty() && lack_E.any().item<bool>()) {
    // A rank borrows among its own sequences: for its own experts, or its share for all.
    const int64_t ranks = task_.ranks.size();
    const bool is_shared = task_.shares_experts();
    const int64_t count = lack_E.size(0) / (is_shared ? ranks : 1);
    const int64_t first = is_shared ? task_.ranks.rank() * count : 0;
    borrowed.emplace(as_vector(is_shared ? lack_E.narrow(0, first, count)
                                         : (lack_E + ranks - 1).floor_divide(ranks)),
                     first);
    models::Block& block = *student_.model().blocks()[layer];
    for (const Tensor& x_BSD : quantized_.tuning_NSD.split(task_.own_batch_size())) {
      borrowed->consider(*block.router(),
                         student_.run(layer, x_BSD.to(task_.device)).router_input_BSD);
    }
    const Tensor target_BSD =
        float_.tuning_NSD.narrow(0, 0, task_.own_batch_size()).to(task_.device, at::kFloat);
    borrowed->settle(*teacher_.model().blocks()[layer], batches_,
                     token_weights(target_BSD).mean().square() / target_BSD.size(2));
    got_E.narrow(0, first, count).copy_(at::tensor(borrowed->counts(), at::kLong));
    task_.ranks.all_sum(got_E);
  }
  report["min_expert_tokens"] = min_expert_tokens();
  report["borrowed_per_expert"] = as_vector(got_E);
  report["short_experts"] = as_vector((got_E < lack_E).nonzero());
  return borrowed;
}

// The head's logits are too many to keep, so error() applies that part itself.
Tensor BlockTuner::run_student(int64_t part, const Tensor& x_BSD) {
  return part == student_.head_part() ? x_BSD : student_.run(part, x_BSD).x_BSD;
}

// Summed over the tokens.
Tensor BlockTuner::error(int64_t part, const Tensor& output_BSD, const Tensor& target_BSD,
                         bool ignores_outliers) {
  if (part == student_.head_part())
    return models::kl_divergence(teacher_.model(), target_BSD, student_.model(), output_BSD);
  const Tensor wide_BSD = target_BSD.to(at::kFloat);
  Tensor miss_BN = ((output_BSD - wide_BSD) * token_weights(wide_BSD)).flatten(1);
  if (const auto count = static_cast<int64_t>(kOutlierShare * static_cast<double>(miss_BN.size(1)));
      ignores_outliers && count > 0)
    miss_BN = miss_BN.scatter(1, std::get<1>(miss_BN.detach().abs().topk(count)), 0);
  return at::dot(miss_BN.flatten(), miss_BN.flatten()) / output_BSD.size(2);
}

// The judging batch reaches the part as `x_BSD`.
BlockTuner::Verdict BlockTuner::judge(int64_t part, const Tensors& values, const Tensor& x_BSD) {
  nn::ScopedBinding binding;
  student_.bind(binding, part, values);
  const Tensor output_BSD = run_student(part, x_BSD.to(task_.device));
  const Tensor sum = error(part, output_BSD, float_.judging_BSD.to(task_.device));
  const auto tokens = static_cast<double>(task_.calibration.batch_size * task_.plan.seqlen);
  return {task_.ranks.all_sum(sum.to(at::kDouble)).item<double>() / tokens, output_BSD};
}

void BlockTuner::add_gradients(int64_t part, const WeightSet& weights,
                               const std::optional<BorrowedTokens>& borrowed, int64_t batch) {
  const int64_t size = task_.own_batch_size();
  std::vector<int64_t> samples(size);
  for (int64_t i = 0; i < size; ++i) {
    const uint64_t seed =
        hash_number(task_.ranks.rank() * size + i, hash_number(part, task_.plan.seed));
    samples[i] = data::SampleOrder(batches_, true, seed).window(batch) * size + i;
  }
  const auto batch_of = [&](const Stream& stream) {
    const Tensor& x_NSD = stream.tuning_NSD;
    return x_NSD.index_select(0, at::tensor(samples, at::kLong).to(x_NSD.device()))
        .to(task_.device);
  };
  const at::AutoGradMode with_gradients(true);
  nn::ScopedBinding binding;
  student_.bind(binding, part, weights.values());
  Tensor loss = error(part, run_student(part, batch_of(quantized_)), batch_of(float_),
                      task_.plan.ignores_outliers);
  if (borrowed) {
    const Tensor own = borrowed->loss(borrowed_, *student_.model().blocks()[part], batch);
    if (own.defined()) loss = loss + own;
  }
  loss.backward();
}

// Signed gradient descent, with a step that falls linearly to zero.
void BlockTuner::step(const WeightSet& weights, int64_t iteration) const {
  const double left = 1 - static_cast<double>(iteration) / static_cast<double>(task_.plan.iters);
  const Tensors learned = weights.learned();
  const Tensors gradients = weights.take_gradients(task_.ranks, task_.shares_experts());
  const std::vector<int64_t> bits = weights.bits();
  for (size_t i = 0; i < learned.size(); ++i)
    learned[i].sub_(gradients[i].sign_(), task_.plan.lr_at(bits[i]) * left);
  weights.keep_in_bounds();
}

std::vector<compile::RegionReport> BlockTuner::reports() const {
  return compile::joined(
      {quantizers_.reports(), student_.reports(), teacher_.reports(), borrowed_.reports()});
}

}  // namespace switchyard::quantize
