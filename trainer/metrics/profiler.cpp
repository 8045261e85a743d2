#include "trainer/metrics/profiler.h"

#include "base/log.h"

namespace switchyard::trainer {
namespace {

constexpr size_t kMostOperators = 25;
constexpr size_t kNameWidth = 64;

}  // namespace

Profiler::Profiler(const Inputs& inputs, int64_t rank)
    : job_(inputs.job), device_(inputs.device), rank_(rank) {}

int64_t Profiler::end_of_trace(int64_t step) const {
  const int64_t every = std::min(job_.profiling.profile_freq, job_.training.steps);
  return (step + every - 1) / every * every;
}

void Profiler::run_step(int64_t step, const std::function<void()>& work) {
  const int64_t end = end_of_trace(step);
  if (!job_.profiling.enable_profiling || end > job_.training.steps ||
      end - step >= job_.profiling.profiler_active) {
    return work();
  }
  if (device_.is_cuda() && !kernels_) kernels_.emplace();
  const double start = log::wall_time();  // Ranks' traces can then be laid side by side.
  const Timeline timeline(device_);
  work();
  add(timeline, step, start, timeline.seconds());
  if (step == end) write_trace(step);
}

void Profiler::add(const Timeline& timeline, int64_t step, double start, double length) {
  const auto record = [&](const std::string& name, const char* category, double from,
                          double seconds) -> Json& {
    return events_.emplace_back(Json{{"name", name},
                                     {"cat", category},
                                     {"ph", "X"},
                                     {"ts", (start + from) * 1e6},
                                     {"dur", seconds * 1e6},
                                     {"pid", rank_},
                                     {"tid", 0}});
  };
  record(fmt::format("step {}", step), "step", 0, length);
  steps_ = {steps_.calls + 1, steps_.seconds + length};
  for (const Timeline::Event& event : timeline.events()) {
    record(event.name, event.is_collective ? "collective" : "operator", event.start,
           event.length)["args"] = {{"Input Dims", event.shapes}};
    Total& total = (event.is_collective ? collectives_ : operators_)[event.name];
    total = {total.calls + (event.resumes ? 0 : 1), total.seconds + event.length};
  }
}

// A trace is not worth a run, so a failure only warns.
void Profiler::write_trace(int64_t step) {
  const fs::path folder = fs::path(job_.job.dump_folder) / job_.profiling.save_traces_folder /
                          fmt::format("iteration_{}", step);
  const Json trace = {{"displayTimeUnit", "ms"},
                      {"traceEvents", std::exchange(events_, Json::array())}};
  try {
    fs::create_directories(folder);
    write_file(folder / fmt::format("rank{}_trace.json", rank_), trace.dump());
    if (kernels_) kernels_->save(folder / fmt::format("rank{}_kernels.json", rank_));
    log::info("wrote a trace to {}", folder.string());
  } catch (const std::exception& error) {
    log::warn_on_any_rank(fmt::format("no trace of step {} was written: {}", step, error.what()));
  }
  kernels_.reset();
}

std::string Profiler::table() const {
  if (steps_.calls == 0) return "";
  const auto steps = static_cast<double>(steps_.calls);
  std::string text;
  double explained = 0;
  const auto row = [&](const std::string& name, const Total& total) {
    text += fmt::format("{:<{}}{:>8.0f}{:>10.2f}{:>7.1f}%\n",
                        name.size() < kNameWidth ? name : name.substr(0, kNameWidth - 4) + "...",
                        kNameWidth, static_cast<double>(total.calls) / steps,
                        1e3 * total.seconds / steps, 100 * total.seconds / steps_.seconds);
    explained += total.seconds;
  };
  const auto section = [&](const char* title, const std::map<std::string, Total>& totals) {
    if (totals.empty()) return;
    text += fmt::format("{:<{}}{:>8}{:>10}{:>8}\n", title, kNameWidth, "calls", "ms", "share");
    std::vector<std::pair<std::string, Total>> sorted(totals.begin(), totals.end());
    std::ranges::stable_sort(sorted, std::greater(),
                             [](const auto& each) { return each.second.seconds; });
    Total rest;
    for (size_t i = 0; const auto& [name, total] : sorted) {
      if (i++ < kMostOperators) {
        row("  " + name, total);
      } else {
        rest = {rest.calls + total.calls, rest.seconds + total.seconds};
      }
    }
    if (rest.calls > 0) row(fmt::format("  {} others", sorted.size() - kMostOperators), rest);
  };
  section("Operators, per step", operators_);
  section("Collectives, per step", collectives_);
  row("Between calls", {0, steps_.seconds - explained});
  row(fmt::format("Step, the mean of {} on rank {}", steps_.calls, rank_), steps_);
  return text;
}

}  // namespace switchyard::trainer
