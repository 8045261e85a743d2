// configs/h100_1b.yaml at its full size, and a few layers of Qwen3.5 at their full width.
#include "tests/cuda/steps.h"

namespace switchyard::test {
namespace {

using stand_in::Dtype;
using ::testing::Contains;

const Words kOneLayer{"--model.config.num_hidden_layers=1"};

void expect_no_wait(const Journal& step) {
  EXPECT_THAT(step.host_waits, IsEmpty());
  for (const stand_in::Copy& copy : step.copies) {
    EXPECT_NE(copy.kind, stand_in::Copy::Kind::kToHost);
    EXPECT_FALSE(copy.is_pageable) << copy.bytes << " bytes";
  }
}

TEST(OneH100, AnOrdinaryStepOnlyQueuesWorkOnOneStream) {
  const WarmJob h100("h100_1b.yaml", {});
  const Journal step = h100.step();
  expect_no_wait(step);
  EXPECT_EQ(step.modules_loaded, 0);
  EXPECT_EQ(step.stream_waits, 0);
  EXPECT_THAT(step.collectives, IsEmpty());
  const std::vector<stand_in::Place> work = computation_of(step);
  for (const stand_in::Place& place : work) ASSERT_EQ(place.stream, stand_in::kDefaultStream);
  EXPECT_THAT(stand_in::opened_gpus(), ElementsAre(0));

  fmt::print("A step queues {} kernels, {} matmuls, {} cuDNN graphs and {} copies or memsets.\n",
             step.launches.size(), step.matmuls.size(), step.cudnn_graphs.size(),
             step.copies.size());
  EXPECT_LE(work.size(), 1300);
  EXPECT_EQ(launches_of(step, "place_pairs").size(), h100.layers()) << "one counting sort each";
  EXPECT_EQ(journal_of([&] { h100.trainer->finish_step(); }).host_waits.size(), 2);
}

TEST(OneH100, TheAllocatorHoldsAboutWhatThePlanPredicts) {
  const WarmJob h100("h100_1b.yaml", {});
  h100.step();
  EXPECT_NEAR(h100.share_of_planned_memory(), 1, 0.1);
}

TEST(OneH100, GatedDeltaNetworksNeitherWaitNorOutgrowThePlan) {
  const WarmJob qwen("qwen3_5_35b_a3b.yaml",
                     {"--model.config={num_hidden_layers: 4, num_experts: 16, vocab_size: 4096}",
                      "--parallelism.expert_parallel_degree=1", "--training.global_batch_size=2",
                      "--data.isolate_documents=true"});
  expect_no_wait(qwen.step());
  EXPECT_NEAR(qwen.share_of_planned_memory(), 1, 0.15);
}

TEST(OneH100, ExpertsGetTheCooperativeKernelOnEveryMultiprocessor) {
  const std::vector<Launch> grouped =
      launches_of(WarmJob("h100_1b.yaml", kOneLayer).step(), kGroupedMatmul);
  // Three matrices have a result and two gradients each, but gate and up share their input's.
  EXPECT_EQ(grouped.size(), 3 * 3 - 1);
  for (const auto& [kernel, grid, block, shared_bytes, place] : grouped) {
    EXPECT_THAT(kernel, HasSubstr("WarpSpecializedCooperative"));
    EXPECT_EQ(grid[0] * grid[1] * grid[2], stand_in::kMultiprocessors);
    EXPECT_THAT(block, ElementsAre(384, 1, 1));  // One warpgroup loads, and two multiply.
    EXPECT_GT(shared_bytes, 48 << 10);
  }
}

TEST(OneH100, AttentionIsCudnnsOnUnrepeatedKeysAndValues) {
  const Journal step = WarmJob("h100_1b.yaml", kOneLayer).step();
  EXPECT_THAT(launches_of(step, "flash"), IsEmpty());
  EXPECT_EQ(step.cudnn_graphs.size(), 2);
  for (const stand_in::CudnnGraph& graph : step.cudnn_graphs) {
    EXPECT_THAT(graph.shapes, Contains(ElementsAre(8, 16, 4096, 128)));
    EXPECT_THAT(graph.shapes, Contains(ElementsAre(8, 4, 4096, 128)));
  }
}

TEST(OneH100, ShortSequencesGetFlashAttention) {
  const Journal step = WarmJob("h100_1b.yaml", kOneLayer + Words{"--training.seq_len=512"}).step();
  expect_no_wait(step);
  EXPECT_THAT(step.cudnn_graphs, IsEmpty());
  EXPECT_EQ(launches_of(step, "flash_fwd_kernel").size(), 1);
  EXPECT_EQ(launches_of(step, "flash_bwd_dq_dk_dv").size(), 1);
}

TEST(OneH100, MatmulsTakeBFloat16AndAddWeightGradientsInFloat32) {
  const Journal step =
      WarmJob("h100_1b.yaml", kOneLayer + Words{"--training.local_batch_size=4"}).step();
  constexpr int64_t kTokens = 4 * 4096;
  // The matmul that makes a weight's gradient is the one that sums over the tokens.
  std::map<int64_t, std::vector<double>> betas_by_size;
  for (const stand_in::Matmul& matmul : step.matmuls) {
    SCOPED_TRACE(fmt::format("{} x {} x {}", matmul.m, matmul.n, matmul.k));
    EXPECT_EQ(matmul.operands, Dtype::kBFloat16);
    EXPECT_FALSE(matmul.reduces_in_result_dtype);
    if (matmul.k != kTokens) continue;
    EXPECT_EQ(matmul.result, Dtype::kFloat);
    betas_by_size[matmul.m * matmul.n].push_back(matmul.beta);
  }
  // The first microbatch overwrites the gradient, and the second adds to it.
  EXPECT_THAT(betas_by_size[2048 * 16 * 128], ElementsAre(0, 0, 1, 1)) << "queries and output";
}

TEST(OneH100, QueriesKeysAndValuesComeFromOneMatmul) {
  const Journal step = WarmJob("h100_1b.yaml", kOneLayer).step();
  constexpr int64_t kWidth = (16 + 4 + 4) * 128;
  EXPECT_EQ(std::ranges::count(step.matmuls, kWidth, &stand_in::Matmul::m), 1);
  EXPECT_EQ(std::ranges::count(step.matmuls, kWidth, &stand_in::Matmul::k), 1) << "its backward";
}

TEST(OneH100, OtherSettingsDoNotMakeTheHostWait) {
  for (const char* flag :
       {"--activation_checkpoint.mode=full", "--activation_checkpoint.mode=selective",
        "--compile.enable=false", "--moe.capacity_factor=1.25", "--moe.max_rows_per_round=65536",
        "--moe.load_balance_coeff=0.001", "--optimizer.name=Muon",
        "--model.config.tie_word_embeddings"}) {
    SCOPED_TRACE(flag);
    expect_no_wait(WarmJob("h100_1b.yaml", kOneLayer + Words{flag}).step());
  }
}

}  // namespace
}  // namespace switchyard::test
