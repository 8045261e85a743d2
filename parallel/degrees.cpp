#include "parallel/degrees.h"

#include <cmath>
#include <numeric>

#include "base/error.h"

namespace switchyard::parallel {
namespace {

constexpr int64_t kMostRanks = 1 << 20;

constexpr Named<Degrees::Reshard> kReshardModes[] = {{"default", Degrees::Reshard::kDefault},
                                                     {"always", Degrees::Reshard::kAlways},
                                                     {"never", Degrees::Reshard::kNever}};
constexpr Named<Degrees::Schedule> kSchedules[] = {
    {"1F1B", Degrees::Schedule::k1F1B},
    {"Interleaved1F1B", Degrees::Schedule::kInterleaved1F1B},
    {"GPipe", Degrees::Schedule::kGPipe}};

struct Dimension {
  const char* key;
  const char* name;
  int64_t Degrees::* degree;
  const char* help;
};

constexpr Dimension kDimensions[] = {
    {"data_parallel_replicate_degree", "replicate", &Degrees::replicate,
     "Copies of the model, each with its own samples."},
    {"data_parallel_shard_degree", "shard", &Degrees::shard,
     "Ranks that shard a copy (FSDP), each with its own samples; -1 takes the ranks that are "
     "left."},
    {"expert_parallel_degree", "expert", &Degrees::expert,
     "Ranks that split the experts, borrowed from shard x context x tensor."},
    {"tensor_parallel_degree", "tensor", &Degrees::tensor,
     "Ranks that split the attention heads and the vocabulary."},
    {"context_parallel_degree", "context", &Degrees::context, "Ranks that split each sequence."},
    {"pipeline_parallel_degree", "pipeline", &Degrees::pipeline, "Ranks that split the layers."},
};

std::string setting(const Degrees& d, int64_t Degrees::* degree) {
  return fmt::format("parallelism.{} = {}",
                     std::ranges::find(kDimensions, degree, &Dimension::degree)->key, d.*degree);
}

// Why the degrees cannot split the model or its sequences, on any number of ranks; or nothing.
std::string misfit(const Degrees& d, const Extents& extents) {
  const auto cannot = [&](int64_t Degrees::* degree, const char* key, int64_t size) {
    return fmt::format("{} cannot split {} = {}", setting(d, degree), key, size);
  };
  if (extents.experts == 0 && d.expert > 1)
    return setting(d, &Degrees::expert) + " needs a model with experts";
  if (extents.experts % d.expert != 0)
    return cannot(&Degrees::expert, "num_experts", extents.experts) + " evenly";
  for (const auto& [key, count] : extents.heads) {
    if (count % d.tensor != 0) return cannot(&Degrees::tensor, key.c_str(), count) + " evenly";
  }
  if (extents.vocabulary < d.tensor)
    return cannot(&Degrees::tensor, "vocab_size", extents.vocabulary);
  const int64_t stages = d.pipeline * d.stages_per_rank();
  if (extents.layers < stages) {
    return cannot(&Degrees::pipeline, "num_hidden_layers", extents.layers) +
           fmt::format(" into {} stages", stages);
  }
  for (int64_t stage = 1; stage <= stages; ++stage) {
    const auto first = [&](int64_t of) {
      return first_layer_of(of, stages, extents.layers, extents.dependent_layers);
    };
    if (first(stage) > first(stage - 1)) continue;
    return cannot(&Degrees::pipeline, "num_hidden_layers", extents.layers) +
           fmt::format(" into {} stages, since indexer_types keeps runs of layers together",
                       stages);
  }
  const int64_t parts = d.context == 1 ? d.tensor : d.context * std::lcm(d.tensor, 2);
  if (extents.seq_len % parts == 0) return "";
  return cannot(d.context == 1 ? &Degrees::tensor : &Degrees::context, "training.seq_len",
                extents.seq_len) +
         fmt::format(" into {} equal parts", parts);
}

// The same on this many ranks.
std::string misfit(const Degrees& d, const Extents& extents, int64_t ranks) {
  if (std::string why = misfit(d, extents); !why.empty()) return why;
  const int64_t fewest = d.fewest_ranks();
  if (d.shard == -1 ? ranks % fewest != 0 : ranks != fewest) {
    std::vector<std::string> given;
    for (const Dimension& dimension : kDimensions) {
      if (d.*dimension.degree != Degrees().*dimension.degree)
        given.push_back(setting(d, dimension.degree));
    }
    return fmt::format("{} needs {}{} rank{}, but the job has {}", fmt::join(given, " with "),
                       d.shard == -1 ? "a multiple of " : "", fewest, fewest == 1 ? "" : "s",
                       ranks);
  }
  if (const int64_t lenders = ranks / (d.replicate * d.pipeline); lenders % d.expert != 0) {
    return fmt::format("{} does not divide shard x context x tensor = {}",
                       setting(d, &Degrees::expert), lenders);
  }
  if (extents.global_batch_size % d.data(ranks) == 0) return "";
  return fmt::format(
      "training.global_batch_size = {} cannot be shared equally by {} data-parallel ranks",
      extents.global_batch_size, d.data(ranks));
}

// Calls `visit` with every choice of degrees whose product divides `ranks`.
void each_layout(Degrees d, int64_t ranks, std::span<int64_t Degrees::* const> open,
                 const std::function<void(const Degrees&)>& visit) {
  if (open.empty()) return visit(d);
  for (int64_t degree = 1; degree <= ranks; ++degree) {
    if (ranks % degree != 0) continue;
    d.*open[0] = degree;
    each_layout(d, ranks / degree, open.subspan(1), visit);
  }
}

// Flags that make the layout fit, those that change it least first.
std::vector<std::string> remedies(const Degrees& asked, const Extents& extents, int64_t ranks,
                                  const Degrees::Filter& accepts) {
  constexpr size_t kShown = 3;
  std::vector<std::pair<double, std::string>> found;
  for (Degrees d : asked.alternatives(ranks, extents)) {
    if (!accepts(d, ranks)) continue;
    if (d.data(ranks) == d.replicate * asked.shard) d.shard = asked.shard;
    double distance = 0;
    for (const auto& [key, name, degree, help] : kDimensions) {
      if (d.*degree == asked.*degree) continue;
      distance += 2 + std::abs(std::log2(std::abs(static_cast<double>(d.*degree) / asked.*degree)));
    }
    found.emplace_back(distance, fmt::format("`{}`", d.as_flags(asked)));
  }
  std::ranges::sort(found);
  std::vector<std::string> nearest;
  for (size_t i = 0; i < std::min(found.size(), kShown); ++i) nearest.push_back(found[i].second);
  return nearest;
}

}  // namespace

void Degrees::declare(Options& options) {
  for (const auto& [key, name, degree, help] : kDimensions) {
    options.add(key, this->*degree, help)
        .at_least(degree == &Degrees::shard ? -1 : 1)
        .at_most(kMostRanks);
  }
  options.add(
      "fsdp_reshard_after_forward", reshard_after_forward, kReshardModes,
      "Whether a block's gathered weights are freed after each use, or kept for the step. The "
      "default keeps them only in a pipeline.");
  options
      .add("expert_parallel_chunks", expert_chunks,
           "Parts that a layer's tokens travel in, so that experts work on one while the next "
           "moves; if unset, 1 over MPI within one machine, and 2 otherwise.")
      .at_least(1)
      .at_most(64);
  options.add("pipeline_parallel_schedule", pipeline_schedule, kSchedules,
              "The order of a pipeline's passes.");
  options
      .add("pipeline_parallel_microbatch_size", pipeline_microbatch_size,
           "Sequences per pipeline pass.")
      .at_least(1)
      .at_most(1 << 24);
  options.add("pipeline_parallel_stages_per_rank", pipeline_stages_per_rank, "For Interleaved1F1B.")
      .at_least(2)
      .at_most(1 << 10);
}

void Degrees::check(int64_t ranks, const Extents& extents, const Filter& accepts) const {
  require(shard != 0, "parallelism.data_parallel_shard_degree must be -1 or at least 1, not 0");
  const std::string why = misfit(*this, extents, ranks);
  if (why.empty()) return;
  const std::vector<std::string> flags = remedies(*this, extents, ranks, accepts);
  std::string advice = flags.empty()
                           ? "no layout fits this number of ranks"
                           : fmt::format("these layouts would work: {}", fmt::join(flags, " or "));
  if (misfit(*this, extents, fewest_ranks()).empty() && accepts(*this, fewest_ranks())) {
    advice += fmt::format("; this one runs under `switchyard launch --nproc-per-node {}`",
                          fewest_ranks());
  }
  reject("{}; {}", why, advice);
}

std::vector<Degrees> Degrees::alternatives(int64_t ranks, const Extents& extents) const {
  constexpr std::array kOuter{&Degrees::replicate, &Degrees::pipeline, &Degrees::context,
                              &Degrees::tensor};
  std::vector<Degrees> all;
  Degrees start = *this;
  start.shard = -1;
  start.expert = 1;
  each_layout(start, ranks, kOuter, [&](const Degrees& outer) {
    if (!misfit(outer, extents, ranks).empty()) return;
    const int64_t lenders = ranks / (outer.replicate * outer.pipeline);
    each_layout(outer, extents.experts == 0 ? 1 : std::gcd(lenders, extents.experts),
                std::array{&Degrees::expert}, [&](const Degrees& d) { all.push_back(d); });
  });
  return all;
}

std::string Degrees::as_flags(const Degrees& other) const {
  std::vector<std::string> flags;
  for (const auto& [key, name, degree, help] : kDimensions) {
    if (this->*degree != other.*degree)
      flags.push_back(fmt::format("--parallelism.{}={}", key, this->*degree));
  }
  return fmt::format("{}", fmt::join(flags, " "));
}

int64_t Degrees::fewest_ranks() const {
  const int64_t lenders = std::abs(shard) * context * tensor;
  const double ranks = static_cast<double>(shard == -1 ? std::lcm(lenders, expert) : lenders) *
                       static_cast<double>(replicate * pipeline);
  return std::llround(std::min(ranks, 1e18));
}

int64_t Degrees::stages_per_rank() const {
  return pipeline > 1 && pipeline_schedule == Schedule::kInterleaved1F1B ? pipeline_stages_per_rank
                                                                         : 1;
}

bool Degrees::reshards() const {
  return reshard_after_forward == Reshard::kDefault ? pipeline == 1
                                                    : reshard_after_forward == Reshard::kAlways;
}

std::string Degrees::describe(int64_t ranks) const {
  Degrees filled = *this;
  filled.shard = data(ranks) / replicate;
  std::vector<std::string> parts;
  for (const auto& [key, name, degree, help] : kDimensions) {
    if (filled.*degree > 1) parts.push_back(fmt::format("{} {}", name, filled.*degree));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

int64_t first_layer_of(int64_t stage, int64_t stages, int64_t layers,
                       const std::vector<int64_t>& dependent_layers) {
  const int64_t even = stage * (layers / stages) + std::min(stage, layers % stages);
  for (int64_t distance = 0;; ++distance) {
    for (const int64_t first : {even - distance, even + distance}) {
      if (std::ranges::count(dependent_layers, first) == 0) return first;
    }
  }
}

}  // namespace switchyard::parallel
