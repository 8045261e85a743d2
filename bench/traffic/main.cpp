// Counts what one training step asks of a GPU, by running the real trainer on one that computes
// nothing. It needs no GPU, and says nothing about time.
#include <fmt/format.h>

#include <regex>

#include "base/files.h"
#include "base/text.h"
#include "bench/traffic/counting_gpu.h"
#include "bench/traffic/lone_rank.h"
#include "tests/gpu/host_device.h"
#include "trainer/trainer.h"

namespace switchyard::bench {
namespace {

constexpr const char* kUsage =
    "usage: bench_traffic                        every GPU job in configs/\n"
    "       bench_traffic JOB RANKS [KEY...]     one job, with a line for each kernel\n";
constexpr double kGigabyte = 1e9;

struct StepCounts {
  Tally tally;
  Messages messages;
  int64_t waits = 0;
};

// The second step, since the first also rounds the weights.
StepCounts count_step(const fs::path& job, int64_t ranks, const std::vector<std::string>& keys,
                      at::Device gpu) {
  const trainer::Inputs inputs(trainer::read_job(job, keys), ranks, 1, gpu);
  Messages messages;
  trainer::Trainer trainer(inputs, lone_rank_of(inputs.job.parallelism, ranks, gpu, messages),
                           /*fills_weights=*/false);
  trainer.start_step();
  take_tally();
  messages = {};
  const int64_t waits = test::host_syncs();
  trainer.start_step();
  return {take_tally(), messages, test::host_syncs() - waits};
}

Work total_of(const std::map<std::string, Work>& by_name) {
  Work total;
  for (const auto& [name, work] : by_name) {
    total.launches += work.launches;
    total.bytes += work.bytes;
  }
  return total;
}

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) / kGigabyte; }

void print_header() {
  fmt::print(
      "| Job | GPUs | Launches | Memory-bound GB | Matmul and attention GB | Host waits | "
      "Collectives | Their GB | Host collectives |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|\n");
}

void print_row(const fs::path& job, int64_t ranks, const StepCounts& step) {
  const Work memory = total_of(step.tally.memory_bound);
  const Work compute = total_of(step.tally.compute_bound);
  fmt::print("| {} | {} | {} | {:.1f} | {:.1f} | {} | {} | {:.1f} | {} |\n", job.stem().string(),
             ranks, memory.launches + compute.launches, gigabytes(memory.bytes),
             gigabytes(compute.bytes), step.waits, step.messages.on_device,
             gigabytes(step.messages.bytes), step.messages.on_host);
}

void print_kernels(const char* title, const std::map<std::string, Work>& by_name) {
  std::vector<std::pair<std::string, Work>> sorted(by_name.begin(), by_name.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& x) { return x.second.bytes; });
  fmt::print("\n{:>8} {:>8}  {}\n", "GB", "Launches", title);
  for (const auto& [name, work] : sorted)
    fmt::print("{:8.2f} {:8}  {}\n", gigabytes(work.bytes), work.launches, name);
}

// The header of a GPU job has the command that plans it.
void print_shipped_jobs(at::Device gpu) {
  const std::regex plan("--gpu \\w+ --world-size (\\d+)");
  print_header();
  for (const fs::path& job : expand_glob("configs/*.yaml")) {
    const std::string text = read_text(job);
    if (std::smatch match; std::regex_search(text, match, plan))
      print_row(job, std::stol(match[1]), count_step(job, std::stol(match[1]), {}, gpu));
  }
}

int run(const std::vector<std::string>& words) {
  const at::Device gpu = install_counting_gpu();
  if (words.empty()) {
    print_shipped_jobs(gpu);
    return 0;
  }
  const int64_t ranks = words.size() < 2 ? 0 : std::strtol(words[1].c_str(), nullptr, 10);
  if (ranks < 1) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  const StepCounts step = count_step(words[0], ranks, {words.begin() + 2, words.end()}, gpu);
  print_header();
  print_row(words[0], ranks, step);
  print_kernels("Memory-bound", step.tally.memory_bound);
  print_kernels("Matmuls and attention", step.tally.compute_bound);
  return 0;
}

}  // namespace
}  // namespace switchyard::bench

int main(int argc, char** argv) {
  try {
    return switchyard::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
