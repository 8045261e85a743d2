// What goes wrong between ranks. These run under mpirun, on 2 and on 4.
#include <ATen/record_function.h>

#include <random>
#include <thread>

#include "base/error.h"
#include "kernels/allocator.h"
#include "tests/parallel/training.h"
#include "trainer/job/same_job.h"

namespace switchyard::test {
namespace {

using enum Training::Where;
using ::testing::ThrowsMessage;

Flags all_split_experts(const std::string& more = "") {
  return layout(fmt::format("expert={} {}", world().size(), more));
}

// Calls `observe` with each operator and collective that this thread starts during `action`.
void watch_operators(const std::function<void(const at::RecordFunction&)>& observe,
                     const std::function<void()>& action) {
  static const std::function<void(const at::RecordFunction&)>* observer = nullptr;
  observer = &observe;
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        (*observer)(call);
        return nullptr;
      }));
  action();
  at::removeCallback(handle);
}

// Channel 0 is positive for every token, no layer changes it, and the routers see nothing else.
void route_all_to_the_first_experts(const std::string& name, const Tensor& weight) {
  if (name.ends_with("embed_tokens.weight")) weight.select(1, 0).fill_(0.1);
  if (name.ends_with("o_proj.weight") || name.ends_with("down_proj.weight")) weight[0].zero_();
  if (name.ends_with("mlp.gate.weight")) weight.zero_().select(1, 0).copy_(at::linspace(1, -1, 8));
}

TEST(Ranks, RawGradientsAndValidationMatchOneProcessAtEveryExpertDegree) {
  for (int64_t degree = 1; degree <= world().size(); degree *= 2) {
    for (const char* mode : kCheckpointingModes) {
      SCOPED_TRACE(fmt::format("degree {} {}", degree, mode));
      Training alone(kAlone, {});
      Training together(kOnAllRanks, layout(fmt::format("expert={}", degree)) + Flags{mode});
      // 19 windows are five batches on two ranks, which run out of data at different times.
      EXPECT_NEAR(together.trainer.validation_loss(), alone.trainer.validation_loss(), 1e-6);
      expect_the_same_step(together, alone);
    }
  }
}

TEST(Ranks, ARankThatGetsNoTokensStillTakesPart) {
  for (const char* more : {"--compile.enable=false", "", "chunks=2", "--moe.max_rows_per_round=24",
                           "--moe.max_rows_per_round=24 --activation_checkpoint.mode=none",
                           "--moe.max_rows_per_round=24 --activation_checkpoint.mode=selective"}) {
    SCOPED_TRACE(more);
    Training alone(kAlone, {});
    Training together(kOnAllRanks,
                      Flags{"--activation_checkpoint.mode=full"} + all_split_experts(more));
    for (Training* training : {&alone, &together})
      training->edit_weights(route_all_to_the_first_experts);
    EXPECT_EQ(expect_the_same_step(together, alone).load_LE.slice(1, 2).sum().item<int64_t>(), 0);
    for (const nn::Piece& piece : together.trainer.pieces()) {
      if (piece.parameter.slot->sharding() != nn::Sharding::kByExpert) continue;
      EXPECT_EQ(piece.gradients.any().item<bool>(), world().rank() == 0);
    }
    expect_one_trace_per_region(together.trainer);
  }
}

TEST(Ranks, UnderAnySkewNoRoundExceedsTheRowCapAndOnlyOneIsInMemory) {
  const auto step = [](const std::string& more) {
    Training training(
        kOnAllRanks,
        all_split_experts("--model.config.moe_intermediate_size=4096 "
                          "--model.config.max_position_embeddings=256 --training.seq_len=256 " +
                          more));
    training.edit_weights(route_all_to_the_first_experts);
    const size_t resident = kernels::allocated_bytes();
    kernels::take_peak_bytes();
    training.trainer.step();
    return std::pair(kernels::take_peak_bytes() - resident,
                     training.trainer.reports().at(1).rows.value().second);
  };
  constexpr size_t kOneTensorOfAllRows = size_t{8} * 256 * 2 * 4096 * sizeof(float);
  for (const char* mode : {"none", "full"}) {
    const auto [bytes, rows] =
        step(fmt::format("--moe.max_rows_per_round=128 --activation_checkpoint.mode={}", mode));
    EXPECT_EQ(rows, world().rank() == 0 ? 128 : 0);
    EXPECT_LT(bytes, kOneTensorOfAllRows) << mode;
  }
}

TEST(Ranks, TwoHundredStepsMakeOneTracePerRegionInEveryMode) {
  if (world().size() > 2) GTEST_SKIP() << "two ranks show it in half the time";
  for (const char* mode : kCheckpointingModes) {
    SCOPED_TRACE(mode);
    Training training(kOnAllRanks, layout("expert=2 --training.steps=200") + Flags{mode});
    for (int step = 0; step < 200; ++step) training.trainer.step();
    expect_one_trace_per_region(training.trainer);
    for (const compile::RegionReport& report : training.trainer.reports()) {
      EXPECT_EQ(report.rows && report.rows->first < report.rows->second,
                report.name == "block.experts");
    }
  }
}

TEST(Ranks, OnlyAWholeBlocksCheckpointRepeatsAnExchange) {
  const auto exchanges = [](const char* compile, const char* mode) {
    Training training(kOnAllRanks, all_split_experts(compile) + Flags{mode});
    int count = 0;
    watch_operators(
        [&](const auto& call) { count += std::string_view(call.name()) == "all-to-all"; },
        [&] { training.trainer.step(); });
    return count;
  };
  for (const char* compile : {"--compile.enable=false", "--compile.enable=true"}) {
    const int least = exchanges(compile, "--activation_checkpoint.mode=none");
    EXPECT_EQ(exchanges(compile, "--activation_checkpoint.mode=selective"), least);
    EXPECT_EQ(exchanges(compile, "--activation_checkpoint.mode=memory_budget"), least);
    EXPECT_EQ(exchanges(compile, "--activation_checkpoint.mode=full"), least + 2 * 2)
        << "tokens and gates, in each layer";
  }
}

TEST(Ranks, AllIssueCollectivesInOneOrderWhenTheyDriftAndOneRunsEagerly) {
  Training training(kOnAllRanks,
                    layout(fmt::format("expert=2 chunks=2 --activation_checkpoint.mode=full "
                                       "--training.steps=200 --compile.enable={}",
                                       world().rank() != 1)));
  std::mt19937 random(world().rank());
  std::string order;
  watch_operators(
      [&](const at::RecordFunction& call) {
        if (call.scope() != at::RecordScope::USER_SCOPE) return;
        order += call.name();
        if (random() % 40 == 0)
          std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
      },
      [&] {
        for (int step = 0; step < 200; ++step) training.trainer.step();
      });
  for (const char* name : {"all-to-all", "all-gather", "reduce-scatter", "all-reduce"})
    EXPECT_NE(order.find(name), std::string::npos) << name;
  const Tensor hashes = world().all().all_gather(
      at::full({1}, static_cast<int64_t>(std::hash<std::string>()(order))));
  EXPECT_TRUE(hashes.eq(hashes[0]).all().item<bool>());
}

TEST(Ranks, TheClippingNormCountsEachWeightOnce) {
  const int64_t ranks = world().size();
  for (const int64_t replicate : {int64_t{1}, ranks / 2}) {
    const parallel::Mesh mesh(world(), {.replicate = replicate, .expert = 2});
    nn::Module model;
    const nn::Parameter& dense = model.add_parameter("dense", at::empty({1}));
    const nn::Parameter& experts =
        model.add_parameter("experts", at::empty({2, 1}), nn::Sharding::kByExpert);
    parallel::shard_experts(model, mesh.expert);
    parallel::ShardedWeights weights({{model.named_parameters()}}, mesh, at::kFloat, true);
    weights.begin_step();
    const Tensors loss = weights.run({0}, [&] {
      return Tensors{(dense->sum() * 12 + experts->sum() * 2 * (3 + mesh.expert.rank())) / ranks};
    });
    weights.backward(loss, {at::ones({})}, /*is_last=*/true);
    weights.finish_step();
    EXPECT_EQ(world().all().all_sum(weights.squared_norm_share()).sqrt().item<double>(), 13);
  }
}

TEST(Ranks, TheLossIsNoMeanOfMeans) {
  // Whatever the input, token 0 has a loss of 4 and token 1 one of 2.
  const auto fix_predictions = [](const std::string& name, const Tensor& weight) {
    weight.fill_(name.ends_with("norm.weight") || name.ends_with("embed_tokens.weight") ? 1 : 0);
    if (name != "lm_head.weight") return;
    weight.select(1, 0).fill_(std::log((1 - std::exp(-4) - std::exp(-2)) / 298));
    weight.select(1, 0).slice(0, 0, 2).copy_(at::tensor({-4, -2}));
  };
  // Sums and counts of (4, 1), (14, 7), and then (0, 0).
  const auto sequence = [](int64_t index) {
    const Tensor labels = at::full({1, 16}, data::kIgnoredLabel);
    if (index < 2) labels.slice(1, 0, index == 0 ? 1 : 7).fill_(index);
    return data::Batch{at::zeros_like(labels), labels};
  };
  for (const char* words : {"", "tensor=2", "context=2", "pipeline=2"}) {
    Training training(
        kOnAllRanks,
        layout(words) + layout("--compile.enable=false --training.local_batch_size=1"));
    training.edit_weights(fix_predictions);
    const parallel::Group& data = training.mesh.data;
    const auto own = [&](int64_t turn) { return sequence(turn * data.size() + data.rank()); };
    EXPECT_NEAR(
        training.trainer.mean_losses(3, [&](int64_t i) { return std::vector{own(i)}; }).loss, 2.25,
        1e-5)
        << words;
    EXPECT_NEAR(training.trainer.step({own(0), own(1), own(2)}).loss, 2.25, 1e-5) << words;
  }
}

TEST(Ranks, NoneHoldsMoreThanItsShardAndAFewBlocks) {
  const size_t before = kernels::allocated_bytes();
  kernels::take_peak_bytes();
  Training training(kOnAllRanks,
                    layout("--model.config.num_hidden_layers=24 --training.seq_len=2 "
                           "--model.config.moe_intermediate_size=256 --compile.enable=false "
                           "--activation_checkpoint.mode=full"));
  training.trainer.step();
  training.trainer.validation_loss();
  training.trainer.save(training.scratch / "weights");
  const int64_t weights = training.inputs.config.num_parameters() * 4;
  // Two gathered blocks, one's gradients, and less than another for everything else.
  EXPECT_LT(kernels::take_peak_bytes() - before, 4 * weights / world().size() + 4 * weights / 24);
}

TEST(Ranks, ANonFiniteGradientOnOneRankStopsAllBeforeTheUpdate) {
  Training training(kOnAllRanks, all_split_experts("--compile.enable=false"));
  const std::vector<nn::Piece>& pieces = training.trainer.pieces();
  const auto expert = std::ranges::find(pieces, nn::Sharding::kByExpert,
                                        [](const auto& p) { return p.parameter.slot->sharding(); });
  if (world().rank() == 1)
    (*expert->parameter.slot)->register_hook([](const Tensor& grad) { return grad * NAN; });
  const Named before = training.weights();
  EXPECT_THAT([&] { training.trainer.step(); },
              ThrowsMessage<JobError>(HasSubstr("gradient norm is nan")));
  expect_close(training.weights(), before, 0);
}

TEST(Ranks, ATokenGoesToARankOnceHoweverManyOfItsExpertsAreThere) {
  const parallel::TokenDispatcher dispatcher(2 * world().size(), world().all());
  const parallel::Route route =
      dispatcher.plan(at::tensor({2, 3, 0, 2}, at::kLong).view({1, 2, 2})).routes.at(0);
  EXPECT_EQ(route.send_rows[0], 1);
  EXPECT_EQ(route.send_rows[1], 2);
  const int64_t rows_from_each[] = {1, 3, 0, 0};
  EXPECT_EQ(route.received.rows_R.numel(), rows_from_each[world().rank()] * world().size());
}

TEST(Ranks, RoundsAreCutOnlyIfARankWouldGetMoreRowsThanTheCap) {
  // Every rank keeps its own twelve tokens, which is more than its share of any rank's cap.
  const Tensor choice_BSK = at::full({1, 12, 1}, world().rank(), at::kLong);
  for (const int64_t cap : {12, 11}) {
    const parallel::DispatchPlan plan =
        parallel::TokenDispatcher(world().size(), world().all(), {.max_rows = cap})
            .plan(choice_BSK);
    EXPECT_EQ(plan.in_rounds, cap < 12);
    for (const parallel::Route& route : plan.routes) EXPECT_LE(route.received.rows_R.numel(), cap);
  }
}

TEST(Ranks, ExpertsWorkOnOneChunkWhileTheOtherTravelsForwardAndBackward) {
  Training training(kOnAllRanks, all_split_experts("chunks=2 --model.config.num_hidden_layers=1"));
  training.trainer.step();  // Traces.
  std::string order;
  watch_operators(
      [&](const at::RecordFunction& call) {
        const std::string_view name = call.name();
        if (name == "all-to-all") order += '>';
        if (name == "switchyard::combined_mm" && !order.ends_with('E')) order += 'E';
      },
      [&] { training.trainer.step(); });
  EXPECT_EQ(order,
            ">>"
            ">>>>E>E>"
            ">>E>>E>>")
      << "the routes, the forward, the backward";
}

TEST(Ranks, ContextParallelismGivesEachTheSameCausalWork) {
  const parallel::Axis context(world().all());
  const Tensor positions = at::arange(8 * world().size()).unsqueeze(0);
  const Tensor own = parallel::own_chunks(positions, context);
  EXPECT_EQ(own.sum().item<int64_t>() * world().size(), positions.sum().item<int64_t>());
  EXPECT_TRUE(parallel::gather_chunks(own, context).equal(positions));
}

TEST(Ranks, AJobThatDiffersOnOneIsNamedByItsKey) {
  const Scratch scratch;  // Each rank has its own, so the paths differ.
  const auto agree = [&](const Flags& on_rank_one) {
    const trainer::Job job = tiny_job(scratch, world().rank() == 1 ? on_rank_one : Flags());
    trainer::require_agreement(trainer::settings_without_paths(job), world());
    trainer::require_agreement(trainer::contents(trainer::Inputs(job, 1)), world());
  };
  EXPECT_NO_THROW(agree({}));
  EXPECT_THAT(
      [&] { agree({"--optimizer.eps=0.5"}); },
      ThrowsMessage<JobError>(HasSubstr("optimizer.eps is 1e-08 on rank 0, but 0.5 (on rank 1)")));
  EXPECT_THAT([&] { agree({"--model.config.rope_theta=5"}); },
              ThrowsMessage<JobError>(HasSubstr("model.config.rope_theta")));
  EXPECT_THAT([&] { agree({"--data.train", scratch / "valid.npy"}); },
              ThrowsMessage<JobError>(HasSubstr("data.train")));
}

}  // namespace
}  // namespace switchyard::test
