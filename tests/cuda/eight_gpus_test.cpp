// configs/qwen3_30b_a3b.yaml at its full width, on eight ranks that each have a GPU.
#include <ATen/record_function.h>

#include <atomic>

#include "base/hash.h"
#include "launch/commands.h"
#include "tests/cuda/steps.h"
#include "tests/launch/jobs.h"

namespace switchyard::test {
namespace {

constexpr int kMostCtas = 16;
constexpr int64_t kChunks = 2;  // Of a microbatch's tokens, which travel one after the other.

// All that a step reads from its GPU is the dispatcher's table: for each rank and each of its
// chunks, the tokens and then the rows that it has for each rank. This fills it in as if routing
// were even.
void route_evenly(int64_t ranks, int64_t tokens, int64_t top_k) {
  const double miss = std::pow(1 - 1 / static_cast<double>(ranks), top_k);
  const int64_t chunk = tokens / kChunks;
  const Tensor table =
      at::tensor({std::lround((1 - miss) * static_cast<double>(chunk)), chunk * top_k / ranks})
          .view({2, 1})
          .repeat({ranks, kChunks, 1, ranks});
  stand_in::answer_reads_with([table](std::span<std::byte> read) {
    if (read.size() == table.nbytes())
      std::memcpy(read.data(), table.const_data_ptr(), read.size());
  });
}

// The hosts of these ranks are connected by Gloo, which tells profilers of each operation.
int count_host_collectives(const std::function<void()>& action) {
  static std::atomic<int> count;
  count = 0;
  const at::CallbackHandle callback = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        count += std::string_view(call.name()).starts_with("gloo:");
        return nullptr;
      }));
  action();
  at::removeCallback(callback);
  return count;
}

// NCCL hangs if two ranks disagree on the order of their operations, even across communicators.
void expect_the_same_collectives_on_all_ranks(const Journal& journal) {
  std::string calls;
  for (const auto& [name, communicator, bytes, peer, place] : journal.collectives)
    calls += fmt::format("{} {} {} {}\n", name, communicator, bytes, peer);
  const Tensor hashes =
      world().all().all_gather(at::tensor({static_cast<int64_t>(hash_bytes(calls))}));
  EXPECT_TRUE((hashes == hashes[0]).all().item<bool>());
}

// Each communicator has an urgent stream of its own, and computation has the default stream.
void expect_separate_streams(const Journal& step) {
  std::map<stand_in::StreamId, int> owners;
  for (const auto& [name, communicator, bytes, peer, place] : step.collectives) {
    ASSERT_EQ(owners.try_emplace(place.stream, communicator).first->second, communicator);
    ASSERT_LT(stand_in::stream_priority(place.stream), 0);
  }
  for (const stand_in::Place& place : computation_of(step))
    ASSERT_EQ(place.stream, stand_in::kDefaultStream);
}

void expect_overlap_until_the_update(const Journal& step) {
  const auto is_beside = [](const Launch& launch) { return launch.place.collectives_beside > 0; };
  const std::vector<Launch> grouped = launches_of(step, kGroupedMatmul);
  EXPECT_GE(2 * std::ranges::count_if(grouped, is_beside), std::ssize(grouped));
  const std::vector<Launch> updates = launches_of(step, "adamw");
  EXPECT_FALSE(updates.empty());
  EXPECT_TRUE(std::ranges::none_of(updates, is_beside));
}

void check_a_step_at_full_width() {
  const Words flags{"--model.config.num_hidden_layers=2"};
  const trainer::Job job = trainer::read_job("configs/qwen3_30b_a3b.yaml", flags);
  route_evenly(job.parallelism.expert, *job.training.local_batch_size * job.training.seq_len,
               job.model.config.at("num_experts_per_tok"));
  const WarmJob qwen("qwen3_30b_a3b.yaml", flags);
  Journal step;
  EXPECT_EQ(count_host_collectives([&] { step = qwen.step(); }), 0);
  EXPECT_EQ(count_host_collectives([] { world().all().all_sum(at::ones(1)); }), 1);

  // A recomputation reuses the sizes that its forward pass has read.
  const int64_t blocks = qwen.layers() * qwen.microbatches();
  EXPECT_EQ(step.host_waits, std::vector<std::string>(blocks, "cudaStreamSynchronize"));
  EXPECT_EQ(step.modules_loaded, 0);
  EXPECT_THAT(stand_in::opened_gpus(), ElementsAre(world().rank()));
  for (const stand_in::Communicator& communicator : stand_in::communicators())
    EXPECT_EQ(communicator.max_ctas, kMostCtas);

  EXPECT_EQ(step.cudnn_graphs.size(), 3 * blocks);  // Forward, recomputed, and backward.
  EXPECT_THAT(launches_of(step, "flash"), IsEmpty());
  for (const Launch& launch : launches_of(step, kGroupedMatmul))
    ASSERT_THAT(launch.kernel, HasSubstr("WarpSpecializedCooperative"));

  expect_the_same_collectives_on_all_ranks(step);
  expect_separate_streams(step);
  expect_overlap_until_the_update(step);
  // A job this close to the GPU's size must not need more than the plan says.
  EXPECT_THAT(qwen.share_of_planned_memory(), AllOf(::testing::Gt(0.8), ::testing::Le(1)));
}

// Filling the weights and saving them takes the host real time, so this model is narrower.
void check_a_whole_run(const fs::path& folder) {
  route_evenly(4, 512, 8);
  const Journal run = journal_of([&] {
    launch::train(
        Words{
            "configs/qwen3_30b_a3b.yaml", "--job.device=cuda",
            "--job.dump_folder=" + folder.string(),
            "--model.config={num_hidden_layers: 1, vocab_size: 512, hidden_size: 256}",
            "--model.config={num_attention_heads: 4, moe_intermediate_size: 128, num_experts: 16}",
            "--training={steps: 2, seq_len: 256, global_batch_size: 16}",
            "--lr_scheduler.warmup_steps=1", "--checkpoint.interval=1"},
        world());
  });
  const std::vector<Launch> grouped = launches_of(run, kGroupedMatmul);
  EXPECT_FALSE(grouped.empty());
  for (const Launch& launch : grouped)  // Tokens and weights both travel meanwhile.
    ASSERT_EQ(launch.grid[0] * launch.grid[1], stand_in::kMultiprocessors - 2 * kMostCtas);
}

// One case, since starting the ranks takes longer than the checks do.
TEST(EightH100s, AStepOverlapsItsCollectivesAndWaitsOnlyForEachLayersSizes) {
  constexpr const char* kFolder = "SWITCHYARD_TEST_RUN_FOLDER";
  if (const auto folder = environment(kFolder)) {
    check_a_step_at_full_width();
    check_a_whole_run(*folder);
    return;
  }
  const Scratch scratch;
  Job ranks(Launcher::kSrun, stand_in::kGpus,
            Words{fmt::format("{}={}", kFolder, (scratch / "out").string())} + this_test());
  // Sanitized ranks that must first compile their kernels may outlast several waits.
  for (int waits = 0; waits < 5; ++waits) ranks.wait();
  EXPECT_THAT(ranks.wait(), ::testing::Each(0)) << ranks.output();
  EXPECT_TRUE(fs::exists(scratch / "out/model/model.safetensors"));
}

}  // namespace
}  // namespace switchyard::test
