#include "quantize/calibration.h"

#include <set>
#include <unordered_set>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "data/sample_order.h"
#include "formats/mapped_tensor.h"

namespace switchyard::quantize {
namespace {

// The whole model's stage then takes some five times as long as the blocks', and sees no window
// so often that it would learn it by heart.
constexpr int64_t kMostModelIters = 700;
constexpr int64_t kMostPasses = 8;
constexpr int64_t kSpareWindows = 4096;  // Among which unseen text is sought.

// The n-grams of some windows. They reveal a copy of that text, wherever its own windows start.
class SeenText {
 public:
  SeenText(const data::Corpus& corpus, std::span<const int64_t> windows) {
    for (const int64_t window : windows) {
      for (const uint64_t hash : ngrams(corpus, window)) hashes_.insert(hash);
    }
  }

  bool has_most_of(const data::Corpus& corpus, int64_t window) const {
    const std::vector<uint64_t> all = ngrams(corpus, window);
    const auto is_seen = [&](uint64_t hash) { return hashes_.contains(hash); };
    return 2 * std::ranges::count_if(all, is_seen) > std::ssize(all);
  }

 private:
  static std::vector<uint64_t> ngrams(const data::Corpus& corpus, int64_t window) {
    constexpr int64_t kTokens = 32;
    const at::Tensor ids_1S = corpus.batch({&window, 1}).inputs_BS;
    const std::string_view bytes = formats::bytes_of(ids_1S);
    const size_t length = std::min(kTokens, corpus.seq_len()) * ids_1S.itemsize();
    std::vector<uint64_t> hashes;
    for (size_t first = 0; first + length <= bytes.size(); first += ids_1S.itemsize())
      hashes.push_back(hash_bytes(bytes.substr(first, length)));
    return hashes;
  }

  std::unordered_set<uint64_t> hashes_;
};

// Different windows, in the proportions of a mix as far as its sources are long enough.
std::vector<int64_t> draw(const data::Corpus& corpus, int64_t seed, int64_t most) {
  const int64_t count = std::min(most, corpus.num_windows());
  const data::SampleOrder order(corpus.num_windows(), true, seed);
  std::vector<int64_t> windows;
  std::set<int64_t> seen;
  for (int64_t i = 0; std::ssize(windows) < count; ++i) {
    const int64_t window = i < count ? corpus.window_of(i, order) : order.window(i - count);
    if (seen.insert(window).second) windows.push_back(window);
  }
  return windows;
}

// Takes up to `count` of the `spare` windows: those with unseen text, unless there are none.
std::vector<int64_t> take_unseen(std::vector<int64_t>& spare, int64_t count,
                                 const data::Corpus& corpus, const SeenText& seen) {
  std::vector<int64_t> taken;
  for (auto next = spare.begin(); next != spare.end() && std::ssize(taken) < count; ++next) {
    if (!seen.has_most_of(corpus, *next)) taken.push_back(*next);
  }
  if (taken.empty())
    taken.assign(spare.begin(), spare.begin() + std::min(count, std::ssize(spare)));
  for (const int64_t window : taken) std::erase(spare, window);
  return taken;
}

void repeat_until(std::vector<int64_t>& windows, int64_t size) {
  for (size_t i = 0; std::ssize(windows) < size; ++i) windows.push_back(windows[i]);
  windows.resize(size);
}

}  // namespace

Calibration::Calibration(const Plan& plan, const data::Corpus& source,
                         const std::optional<data::Corpus>& held_out)
    : tuning(source.with_seq_len(plan.seqlen, plan.prefix + "dataset")),
      measuring(held_out.value_or(tuning)),
      measures_elsewhere(held_out.has_value()) {
  const int64_t available = tuning.num_windows();
  require(available > 1,
          "{0}dataset has one sequence of {1} tokens, but one to tune on and one to judge on are "
          "needed; add text or lower {0}seqlen",
          plan.prefix, plan.seqlen);
  const auto an_eighth = [&](int64_t most) { return std::clamp<int64_t>(available / 8, 1, most); };
  const int64_t to_measure = held_out ? 0 : an_eighth(plan.eval_nsamples);
  const int64_t to_judge = std::min(an_eighth(plan.batch_size), available - to_measure - 1);
  nsamples = std::min(plan.nsamples, available - to_measure - to_judge);
  batch_size = std::min(plan.batch_size, nsamples);
  if (nsamples < plan.nsamples) {
    log::warn("the calibration data is short: tuning on {} sequences, not {}nsamples = {}",
              nsamples, plan.prefix, plan.nsamples);
  }

  const int64_t spares =
      std::max(kSpareWindows, batch_size + std::min(plan.eval_nsamples, measuring.num_windows()));
  tuning_windows = draw(tuning, plan.seed, nsamples + spares);
  std::vector spare(tuning_windows.begin() + nsamples, tuning_windows.end());
  tuning_windows.resize(nsamples);
  const SeenText seen(tuning, tuning_windows);
  judging_windows = take_unseen(spare, std::min(to_judge, batch_size), tuning, seen);
  if (held_out) spare = draw(measuring, plan.seed, spares);
  measuring_windows = take_unseen(spare, plan.eval_nsamples, measuring, seen);
  measures_unseen_text = !seen.has_most_of(measuring, measuring_windows[0]);

  const int64_t usable =
      available - std::ssize(judging_windows) - (held_out ? 0 : std::ssize(measuring_windows));
  model_iters =
      plan.model_iters.value_or(std::min(kMostModelIters, kMostPasses * usable / batch_size));
  if (judging_windows.empty()) judging_windows = measuring_windows;  // There are only two in all.
  repeat_until(judging_windows, batch_size);
  repeat_until(tuning_windows, (nsamples + batch_size - 1) / batch_size * batch_size);
}

std::vector<int64_t> Calibration::fresh_windows(int64_t count, int64_t seed) const {
  std::set<int64_t> reserved(judging_windows.begin(), judging_windows.end());
  if (!measures_elsewhere) reserved.insert(measuring_windows.begin(), measuring_windows.end());
  const SeenText measured(measuring, measuring_windows);
  const data::SampleOrder order(tuning.num_windows(), true, seed);
  std::vector<int64_t> windows;
  for (int64_t i = 0; std::ssize(windows) < count; ++i) {
    const int64_t window = tuning.window_of(i, order);
    const bool is_kept_out =
        reserved.contains(window) || (measures_unseen_text && measured.has_most_of(tuning, window));
    // A heavily weighted source may have nothing else, so a tuning window stands in.
    windows.push_back(is_kept_out ? tuning_windows[i % nsamples] : window);
  }
  return windows;
}

}  // namespace switchyard::quantize
