#include "quantize/calibration.h"

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "data/sample_order.h"

namespace switchyard::quantize {
namespace {

// The whole model's stage then takes some five times as long as the blocks', and sees no window
// so often that it would learn it by heart.
constexpr int64_t kMostModelIters = 700;
constexpr int64_t kMostPasses = 8;

// Different windows, in the proportions of a mix as far as its sources are long enough.
std::vector<int64_t> draw(const data::Corpus& corpus, int64_t seed, int64_t count) {
  const data::SampleOrder order(corpus.num_windows(), true, seed);
  std::vector<int64_t> windows;
  std::set<int64_t> seen;
  for (int64_t i = 0; std::ssize(windows) < count; ++i) {
    const int64_t window = i < count ? corpus.window_of(i, order) : order.window(i - count);
    if (seen.insert(window).second) windows.push_back(window);
  }
  return windows;
}

}  // namespace

Calibration::Calibration(const Plan& plan, const data::Corpus& source,
                         const std::optional<data::Corpus>& held_out)
    : tuning(source.with_seq_len(plan.seqlen, plan.prefix + "dataset")),
      measuring(held_out.value_or(tuning)),
      measures_elsewhere(held_out.has_value()) {
  const int64_t available = tuning.num_windows();
  const int64_t reserved = held_out ? 0 : std::clamp<int64_t>(available / 8, 1, plan.eval_nsamples);
  const int64_t wanted = std::min(plan.nsamples, available - reserved);
  require(wanted > 0,
          "{}dataset has one sequence of {} tokens, but one to tune on and one to measure on are "
          "needed; add text or lower {}seqlen",
          plan.prefix, plan.seqlen, plan.prefix);
  batch_size = std::min(plan.batch_size, wanted);
  const int64_t count = wanted / batch_size * batch_size;
  if (count < plan.nsamples) {
    log::warn("{}: tuning on {} sequences, not {}nsamples = {}",
              wanted < plan.nsamples ? "the calibration data is short" : "batches must be whole",
              count, plan.prefix, plan.nsamples);
  }
  tuning_windows =
      draw(tuning, plan.seed, held_out ? count : std::min(available, count + plan.eval_nsamples));
  measuring_windows =
      held_out ? draw(measuring, plan.seed, std::min(plan.eval_nsamples, measuring.num_windows()))
               : std::vector(tuning_windows.begin() + count, tuning_windows.end());
  tuning_windows.resize(count);
  const int64_t usable = available - (held_out ? 0 : std::ssize(measuring_windows));
  model_iters =
      plan.model_iters.value_or(std::min(kMostModelIters, kMostPasses * usable / batch_size));
}

std::vector<int64_t> Calibration::fresh_windows(int64_t count, int64_t seed) const {
  std::set<int64_t> reserved;
  if (!measures_elsewhere) reserved.insert(measuring_windows.begin(), measuring_windows.end());
  const data::SampleOrder order(tuning.num_windows(), true, seed);
  std::vector<int64_t> windows;
  for (int64_t i = 0; std::ssize(windows) < count; ++i) {
    const int64_t window = tuning.window_of(i, order);
    // A heavily weighted source may have nothing else, so a tuning window stands in.
    windows.push_back(reserved.contains(window) ? tuning_windows[i % tuning_windows.size()]
                                                : window);
  }
  return windows;
}

}  // namespace switchyard::quantize
