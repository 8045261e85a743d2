// What is decided before any rank communicates.
#include "parallel/pipeline.h"
#include "tests/parallel/training.h"

namespace switchyard::test {
namespace {

using parallel::Pass;

// Runs every rank's passes as soon as their inputs exist, a forward in 1 unit and a backward in 2.
// Returns when the last one ends, or 0 if they deadlock.
int64_t simulate(const parallel::PipelineSchedule& schedule, int64_t ranks, int64_t microbatches) {
  std::map<std::tuple<bool, int64_t, int64_t>, int64_t> ends;
  std::vector<size_t> next(ranks);
  std::vector<int64_t> clocks(ranks);
  std::vector<int64_t> held(ranks);
  for (bool moved = true; std::exchange(moved, false);) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const std::vector<Pass> passes = schedule.passes(rank, microbatches);
      for (; next[rank] < passes.size(); ++next[rank], moved = true) {
        const auto [is_backward, stage, microbatch] = passes[next[rank]];
        std::tuple input(is_backward, stage + (is_backward ? 1 : -1), microbatch);
        if (is_backward && stage == schedule.num_stages() - 1) input = {false, stage, microbatch};
        if ((is_backward || stage > 0) && !ends.contains(input)) break;
        const int64_t start = std::max(clocks[rank], ends.contains(input) ? ends[input] : 0);
        ends[{is_backward, stage, microbatch}] = clocks[rank] = start + (is_backward ? 2 : 1);
        held[rank] += is_backward ? -1 : 1;
        EXPECT_LE(held[rank], schedule.depth(rank));
      }
    }
  }
  return std::ssize(ends) == 2 * schedule.num_stages() * microbatches ? std::ranges::max(clocks)
                                                                      : 0;
}

TEST(PipelineSchedule, EveryOneFinishesWithTheBubbleOfItsPaper) {
  for (const char* kind : {"GPipe", "1F1B", "Interleaved1F1B"}) {
    for (int64_t ranks = 1; ranks <= 5; ++ranks) {
      for (int64_t microbatches = 1; microbatches <= 12; ++microbatches) {
        SCOPED_TRACE(fmt::format("{} on {} ranks, {} microbatches", kind, ranks, microbatches));
        const parallel::Degrees degrees{
            .pipeline = ranks, .pipeline_schedule = kind, .pipeline_stages_per_rank = 3};
        const int64_t time = simulate({degrees, microbatches}, ranks, microbatches);
        EXPECT_GT(time, 0);
        if (degrees.stages_per_rank() == 1 || microbatches % ranks == 0) {
          EXPECT_EQ(time, 3 * (microbatches * degrees.stages_per_rank() + ranks - 1));
        }
      }
    }
  }
}

TEST(Degrees, AnImpossibleLayoutNamesItsKeyAndEveryRemedyWorks) {
  const std::tuple<int64_t, const char*, const char*> cases[] = {
      {4, "tensor=4", "tensor_parallel_degree = 4 cannot split num_key_value_heads = 2"},
      {3, "expert=3", "expert_parallel_degree = 3 cannot split num_experts = 8"},
      {3, "", "training.global_batch_size = 8"},
      {3, "context=3", "context_parallel_degree = 3 cannot split training.seq_len = 16"},
      {4, "pipeline=4", "pipeline_parallel_degree = 4 cannot split num_hidden_layers = 2"},
      {2, "pipeline=2 schedule=Interleaved1F1B", "into 4 stages"},
      {1, "tensor=2 expert=4", "--nproc-per-node 4"},
      {4, "replicate=2 expert=4", "needs a multiple of 8 ranks"},
      {8, "shard=2 tensor=2", "needs 4 ranks, but the job has 8"},
      {4, "shard=2 pipeline=2 expert=4", "does not divide shard x context x tensor = 2"},
      {2, "replicate=1048576 shard=1048576 context=8 tensor=2", "but the job has 2"}};
  const Scratch scratch;
  for (const auto& [ranks, words, expected] : cases) {
    const auto outcome = [&](const std::string& flags) {
      const std::string job = std::string(words) + " " + flags;
      return rejection([&] { trainer::Inputs(tiny_job(scratch, layout(job)), ranks); });
    };
    std::string message = outcome("");
    EXPECT_THAT(message, HasSubstr(expected));
    int remedies = 0;
    for (size_t at = 0; (at = message.find("`--", at)) != std::string::npos; ++remedies) {
      ++at;
      EXPECT_EQ(outcome(message.substr(at, message.find('`', at) - at)), "(accepted)") << message;
    }
    EXPECT_EQ(remedies > 0, ranks != 3) << message;
  }
}

}  // namespace
}  // namespace switchyard::test
