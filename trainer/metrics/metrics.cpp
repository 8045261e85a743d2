#include "trainer/metrics/metrics.h"

#include "base/log.h"
#include "base/process.h"
#include "base/stderr.h"
#include "base/terminal.h"
#include "kernels/peak_flops.h"
#include "parallel/device.h"
#include "trainer/objectives/cross_entropy.h"

namespace switchyard::trainer {
namespace {

// Adds the terms to a row, and returns their part of a log line. That leaves out a lone term, which
// would only repeat the loss.
std::string add_terms(const std::vector<TermMean>& terms, Json& row) {
  std::string text;
  for (const auto& [name, value] : terms) {
    row[name] = value;
    if (terms.size() > 1) text += fmt::format("  {}: {:.4f}", name, value);
  }
  return text;
}

// Adapters count as trained norms do: they need the activations' gradients, and little else.
bool has_no_gradient(const Job& job, const std::string& parameter) {
  return job.lora.is_on() ? parameter.find("norm") == std::string::npos
                          : job.optimizer.freezes(parameter);
}

}  // namespace

Metrics::Metrics(const Inputs& inputs, const Feed& feed, const RunFolder* folder,
                 parallel::Group ranks)
    : job_(inputs.job),
      ranks_(std::move(ranks)),
      feed_(feed),
      logged_{feed.taken().by_position_S.clone(), feed.taken().labelled},
      flops_(inputs.config, std::bind_front(has_no_gradient, std::cref(job_))),
      feeds_per_token_(sum_over_ranks(feed.fraction())),
      gpu_(kernels::find_gpu(inputs.device)),
      peak_flops_(sum_over_ranks(
          gpu_ ? parallel::known_peak_flops(gpu_->info.name, inputs.compute_dtype).value_or(NAN)
               : kernels::cpu_peak_flops(inputs.compute_dtype))) {
  if (folder == nullptr) return;
  steps_file_.emplace(folder->metrics());
  if (inputs.config.num_experts > 0) routing_.emplace(inputs.config);
  if (inputs.validation) validation_file_.emplace(folder->validation());
  if (job_.metrics.enable_tensorboard) board_.emplace(*folder, inputs);
  if (terminal::is_attached()) bar_.emplace("training", job_.training.steps, "steps");
}

double Metrics::sum_over_ranks(double value) const {
  return ranks_.all_sum(at::scalar_tensor(value, at::kDouble)).item<double>();
}

Metrics::Work Metrics::take_work(double dropped) {
  const models::TokenCounts& all = feed_.taken();
  const models::TokenCounts own{all.by_position_S - logged_.by_position_S,
                                all.labelled - logged_.labelled};
  logged_ = {all.by_position_S.clone(), all.labelled};
  const at::Tensor sums =
      ranks_.all_sum(at::tensor({own.total(), flops_.count(own, dropped)}, at::kDouble));
  return {sums[0].item<double>() / feeds_per_token_, sums[1].item<double>() / feeds_per_token_};
}

bool Metrics::logs(int64_t step) const {
  return step == 1 || step == job_.training.steps || step % job_.metrics.log_freq == 0;
}

void Metrics::count_step(int64_t step, double seconds) {
  if (bar_) bar_->set(step);
  ++steps_since_log_;
  seconds_since_log_ += seconds;
}

void Metrics::record_step(const StepStats& stats) {
  const int64_t last = job_.training.steps;
  const double seconds = std::exchange(seconds_since_log_, 0);
  const double step_seconds = seconds / static_cast<double>(std::exchange(steps_since_log_, 0));
  const Work work = take_work(stats.dropped);
  const double memory_mb = sum_over_ranks(peak_rss_mb());
  const double gpu_mb =
      gpu_ ? ranks_.all_gather(at::full({1}, gpu_->peak_bytes() >> 20, at::kDouble))
                 .max()
                 .item<double>()
           : 0;
  if (!steps_file_) return;
  const double tokens_per_second = work.tokens / seconds;
  const double mfu = work.flops / seconds / peak_flops_;
  Json row = {{"step", stats.step},
              {"loss", stats.loss},
              {"grad_norm", stats.grad_norm},
              {"lr", stats.lr},
              {"step_seconds", step_seconds},
              {"tokens_per_second", tokens_per_second},
              {"tflops", work.flops / seconds / 1e12},
              {"mfu", mfu},
              {"peak_rss_mb", memory_mb},
              {"ranks", ranks_.size()}};
  const std::string terms = add_terms(stats.terms, row);
  if (stats.batch != stats.step) row["batch"] = stats.batch;
  if (gpu_) row["peak_gpu_mb"] = gpu_mb;
  std::string routing;
  if (routing_) {
    routing_->record(stats, row);
    routing = fmt::format("  overload: {:.2f}", row["worst_overload"].get<double>());
    if (row["idle_experts"] > 0) routing += fmt::format("  idle: {}", row["idle_experts"].dump());
  }
  if (routing_ && job_.moe.capacity_factor) {
    row["dropped_fraction"] = stats.dropped;
    routing += fmt::format("  dropped: {:.1f}%", 100 * stats.dropped);
  }
  steps_file_->append(row);
  if (board_) board_->add_step(row);

  // The first step compiles, so it says nothing about the rest.
  const std::string left =
      stats.step == 1 && last > 1
          ? "?"
          : log::as_clock(step_seconds * static_cast<double>(last - stats.step));
  using terminal::Color;
  log::write_verbatim(fmt::format(
      "step: {:>{}}/{}  {}{}  grad_norm: {:7.4f}  lr: {:.2e}  memory: {:.2f}GiB  {}  mfu: {}{}  "
      "left: {}",
      stats.step, std::to_string(last).size(), last,
      terminal::paint(Color::kGreen, fmt::format("loss: {:7.4f}", stats.loss)), terms,
      stats.grad_norm, stats.lr, (gpu_ ? gpu_mb : memory_mb) / 1024,
      terminal::paint(Color::kCyan,
                      fmt::format("tps: {:>6}", log::with_commas(std::llround(tokens_per_second)))),
      std::isnan(mfu) ? "unknown" : fmt::format("{:4.1f}%", 100 * mfu), routing, left));
}

void Metrics::record_validation(int64_t step, const Losses& losses) {
  if (!validation_file_) return;
  Json row = {{"step", step}, {"loss", losses.loss}};
  std::string more = add_terms(losses.terms, row);
  if (row.contains(CrossEntropy::kTerm)) {
    const double perplexity = std::exp(row[CrossEntropy::kTerm].get<double>());
    row["perplexity"] = perplexity;
    more += fmt::format("  perplexity: {:.3f}", perplexity);
  }
  validation_file_->append(row);
  if (board_) board_->add_validation(row);
  log::info("validation at step {}  loss: {:.4f}{}", step, losses.loss, more);
}

void Metrics::sync() {
  if (steps_file_) steps_file_->sync();
  if (validation_file_) validation_file_->sync();
}

}  // namespace switchyard::trainer
