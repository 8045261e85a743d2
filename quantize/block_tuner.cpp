#include "quantize/block_tuner.h"

#include "base/hash.h"
#include "base/progress.h"
#include "data/sample_order.h"

namespace switchyard::quantize {
namespace {

constexpr int64_t kIterationsPerCheck = 10;
constexpr double kOutlierShare = 0.001;

bool needs_statistics(const Task& task) {
  return task.plan.searches || std::ranges::any_of(task.layout.schemes, [](const auto& each) {
           return each.second.has_input_scale();
         });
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
      teacher_(task.layout, task.plan.seqlen, task.bench_options("float.", false)),
      student_(task.layout, task.plan.seqlen, task.bench_options("", true)),
      borrowed_("borrowed_tokens", &models::Block::experts, {.enable = task.plan.compile}) {
  if (needs_statistics(task)) statistics_.emplace(teacher_.model());
}

Outcome BlockTuner::tune(int64_t part) {
  const Plan& plan = task_.plan;
  const Tensors floats = teacher_.read(part, task_.floats);
  nn::ScopedBinding binding;
  teacher_.bind(binding, part, floats);
  student_.bind(binding, part, floats);
  const Tensor load_E = advance(teacher_, part, float_NSD_);
  const auto [importance, ranges] = statistics_
                                        ? statistics_->take(task_.ranks, task_.shares_experts())
                                        : InputStatistics::Gathered();
  student_.set_input_ranges(ranges);

  WeightSet weights(task_.layout, quantizers_, student_, part, floats);
  Json report = Json::object();
  if (part == kEmbeddingPart) {
    if (plan.searches || plan.iters > 0) weights.search({});
  } else {
    const auto borrowed = weights.is_all_float() ? std::nullopt : borrow(part, load_E, report);
    double least = error_on_fixed_batch(part, weights);
    report["rtn_loss"] = least;
    Tensors best = weights.snapshot();
    const auto consider = [&] {
      const double now = error_on_fixed_batch(part, weights);
      if (now <= least) best = weights.snapshot();
      least = std::fmin(least, now);
    };
    if (plan.searches) {
      weights.search(importance);
      consider();
    }
    const int64_t iters = weights.is_all_float() ? 0 : plan.iters;
    Progress progress("tuning", iters, "iterations");
    for (int64_t done = 1; done <= iters; ++done) {
      step(part, weights, borrowed, done - 1);
      if (done % kIterationsPerCheck == 0 || done == iters) consider();
      progress.set(done);
    }
    weights.restore(best);
    report["loss"] = least;
  }

  const at::NoGradGuard no_grad;
  student_.bind(binding, part, weights.values());
  const Tensor reached_E = advance(student_, part, quantized_NSD_);
  report["tokens_per_expert"] = reached_E.defined() ? as_vector(reached_E) : std::vector<int64_t>();
  return {weights.results(ranges),
          task_.calibration.model_iters > 0 ? weights.state() : NamedTensors(), report};
}

void BlockTuner::pass(int64_t part, const WeightReader& rounded, const NamedTensors& input_ranges) {
  nn::ScopedBinding binding;
  teacher_.bind(binding, part, teacher_.read(part, task_.floats));
  student_.bind(binding, part, student_.read(part, rounded));
  student_.set_input_ranges(input_ranges);
  advance(teacher_, part, float_NSD_);
  advance(student_, part, quantized_NSD_);
  if (statistics_) statistics_->take({}, false);
}

Tensor BlockTuner::advance(Workbench& bench, int64_t part, Tensor& x_NSD) const {
  const at::NoGradGuard no_grad;
  const int64_t size = task_.calibration.batch_size;
  if (part == kEmbeddingPart) {
    Tensors ids;
    for (int64_t p = 0; p < batches_; ++p)
      ids.push_back(
          task_.own_ids(std::span(task_.calibration.tuning_windows).subspan(p * size, size)));
    x_NSD = bench.embed(at::cat(ids));
    return {};
  }
  if (part == bench.head_part()) {
    // The logits are too many to keep, and are formed here only for the statistics.
    const int64_t chunk = tokens_per_chunk(task_.layout.config);
    if (!statistics_ || &bench != &teacher_) return {};
    for (const Tensor& x : x_NSD.flatten(0, 1).unsqueeze(0).split(chunk, 1))
      bench.model().logits(x);
    return {};
  }
  Tensor load_E;
  for (const Tensor& x_BSD : x_NSD.split(task_.own_batch_size())) {
    const models::BlockOutput out = bench.run(part, x_BSD);
    x_BSD.copy_(out.x_BSD);
    load_E = load_E.defined() ? load_E + out.load_E : out.load_E;
  }
  return load_E.numel() == 0 ? Tensor() : task_.ranks.all_sum(load_E.clone());
}

int64_t BlockTuner::min_expert_tokens() const {
  const models::ModelConfig& config = task_.layout.config;
  const int64_t tokens = std::ssize(task_.calibration.tuning_windows) * task_.plan.seqlen;
  return task_.plan.min_expert_tokens.value_or(
      std::max<int64_t>(tokens * config.top_k / config.num_experts / 4, 1));
}

std::optional<BorrowedTokens> BlockTuner::borrow(int64_t layer, const Tensor& load_E,
                                                 Json& report) {
  if (!load_E.defined() || task_.plan.iters == 0) return std::nullopt;
  const at::NoGradGuard no_grad;
  const Tensor lack_E = (min_expert_tokens() - load_E.cpu()).clamp_min(0);
  const Tensor got_E = at::zeros_like(lack_E);
  std::optional<BorrowedTokens> borrowed;
  if (lack_E.any().item<bool>()) {
    // A rank borrows among its own sequences: for its own experts, or its share for all.
    const int64_t ranks = task_.ranks.size();
    const bool is_shared = task_.shares_experts();
    const int64_t count = lack_E.size(0) / (is_shared ? ranks : 1);
    const int64_t first = is_shared ? task_.ranks.rank() * count : 0;
    borrowed.emplace(as_vector(is_shared ? lack_E.narrow(0, first, count)
                                         : (lack_E + ranks - 1).floor_divide(ranks)),
                     first);
    models::Block& block = *student_.model().blocks()[layer];
    for (const Tensor& x_BSD : quantized_NSD_.split(task_.own_batch_size()))
      borrowed->consider(*block.router(), student_.run(layer, x_BSD).router_input_BSD);
    const Tensor target_BSD = float_NSD_.narrow(0, 0, task_.own_batch_size()).to(at::kFloat);
    borrowed->settle(*teacher_.model().blocks()[layer], batches_,
                     token_weights(target_BSD).mean().square() / target_BSD.size(2));
    if (statistics_) statistics_->take({}, false);
    got_E.narrow(0, first, count).copy_(at::tensor(borrowed->counts(), at::kLong));
    task_.ranks.all_sum(got_E);
  }
  report["min_expert_tokens"] = min_expert_tokens();
  report["borrowed_per_expert"] = as_vector(got_E);
  report["short_experts"] = as_vector((got_E < lack_E).nonzero());
  return borrowed;
}

// Summed over these of this rank's sequences.
Tensor BlockTuner::error(int64_t part, const Tensor& samples, bool ignores_outliers) {
  const Tensor x_BSD = quantized_NSD_.index_select(0, samples);
  const Tensor target_BSD = float_NSD_.index_select(0, samples);
  if (part == student_.head_part()) return divergence(teacher_, target_BSD, student_, x_BSD);
  const Tensor wide_BSD = target_BSD.to(at::kFloat);
  Tensor miss_BN =
      ((student_.run(part, x_BSD).x_BSD - wide_BSD) * token_weights(wide_BSD)).flatten(1);
  if (const auto count = static_cast<int64_t>(kOutlierShare * static_cast<double>(miss_BN.size(1)));
      ignores_outliers && count > 0)
    miss_BN = miss_BN.scatter(1, std::get<1>(miss_BN.detach().abs().topk(count)), 0);
  return at::dot(miss_BN.flatten(), miss_BN.flatten()) / x_BSD.size(2);
}

// Per token.
double BlockTuner::error_on_fixed_batch(int64_t part, const WeightSet& weights) {
  const at::NoGradGuard no_grad;
  nn::ScopedBinding binding;
  student_.bind(binding, part, weights.values());
  const Tensor sum = error(part, at::arange(task_.own_batch_size(), task_.device)).to(at::kDouble);
  return task_.ranks.all_sum(sum).item<double>() /
         static_cast<double>(task_.calibration.batch_size * task_.plan.seqlen);
}

// Signed gradient descent, with a step that falls linearly to zero.
void BlockTuner::step(int64_t part, const WeightSet& weights,
                      const std::optional<BorrowedTokens>& borrowed, int64_t iteration) {
  const Plan& plan = task_.plan;
  const int64_t size = task_.own_batch_size();
  std::vector<int64_t> samples(size);
  for (int64_t i = 0; i < size; ++i) {
    const uint64_t seed = hash_number(task_.ranks.rank() * size + i, hash_number(part, plan.seed));
    samples[i] = data::SampleOrder(batches_, true, seed).window(iteration) * size + i;
  }
  {
    const at::AutoGradMode with_gradients(true);
    nn::ScopedBinding binding;
    student_.bind(binding, part, weights.values());
    Tensor loss =
        error(part, at::tensor(samples, at::kLong).to(task_.device), plan.ignores_outliers);
    if (borrowed) {
      const Tensor own = borrowed->loss(borrowed_, *student_.model().blocks()[part], iteration);
      if (own.defined()) loss = loss + own;
    }
    loss.backward();
  }
  const at::NoGradGuard no_grad;
  const double rate =
      plan.lr * (1 - static_cast<double>(iteration) / static_cast<double>(plan.iters));
  const Tensors gradients = weights.take_gradients(task_.ranks, task_.shares_experts());
  for (size_t i = 0; const Tensor& learned : weights.learned())
    learned.sub_(gradients[i++].sign_(), rate);
  weights.keep_in_bounds();
}

std::vector<compile::RegionReport> BlockTuner::reports() const {
  return compile::joined(
      {quantizers_.reports(), student_.reports(), teacher_.reports(), borrowed_.reports()});
}

}  // namespace switchyard::quantize
