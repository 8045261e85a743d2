// These run under mpirun, on 2 and on 4 ranks. Each rank checks itself against one process.
#include <ATen/record_function.h>

#include <thread>

#include "base/error.h"
#include "tests/support.h"
#include "trainer/trainer.h"

namespace switchyard::test {
namespace {

using trainer::Inputs;
using trainer::StepStats;
using trainer::Trainer;

struct Pair {
  Pair(int64_t degree, std::vector<std::string> flags)
      : alone_inputs(tiny_job(scratch, {"--compile.enable=false"}), 1),
        inputs(tiny_job(scratch, with_degree(std::move(flags), degree)), world().size()),
        mesh(world(), inputs.job.parallelism),
        alone(alone_inputs, {}),
        together(inputs, mesh) {}

  static std::vector<std::string> with_degree(std::vector<std::string> flags, int64_t degree) {
    flags.push_back(fmt::format("--parallelism.expert_parallel_degree={}", degree));
    return flags;
  }

  // Calls `visit` with each of this rank's parameters, the one process's, and the rows of it here.
  void each_parameter(
      const std::function<void(const std::string&, const Tensor&, const Tensor&, int64_t)>& visit) {
    const auto whole = alone.model().named_parameters();
    const auto local = together.model().named_parameters();
    for (size_t i = 0; i < local.size(); ++i) {
      const bool sharded = local[i].slot->sharding() == nn::Sharding::kByExpert;
      const Tensor& mine = **local[i].slot;
      visit(local[i].name, mine, **whole[i].slot, sharded ? mesh.expert.rank() * mine.size(0) : 0);
    }
  }

  StepStats expect_the_same_step() {
    const StepStats want = alone.step();
    StepStats got = together.step();
    EXPECT_NEAR(got.loss / want.loss, 1, 1e-6);
    EXPECT_NEAR(got.aux_loss / want.aux_loss, 1, 1e-6);
    EXPECT_NEAR(got.grad_norm / want.grad_norm, 1, 1e-6);
    EXPECT_TRUE(got.load_LE.equal(want.load_LE));
    each_parameter([](const std::string& name, const Tensor& mine, const Tensor& whole,
                      int64_t first) {
      EXPECT_TRUE(close(mine.grad(), whole.grad().narrow(0, first, mine.size(0)), 1e-5)) << name;
    });
    return got;
  }

  Scratch scratch;
  Inputs alone_inputs;
  Inputs inputs;
  parallel::Mesh mesh;
  Trainer alone;
  Trainer together;
};

TEST(Ranks, InitialWeightsRawGradientsAndValidationMatchOneProcess) {
  for (int64_t degree = 1; degree <= world().size(); degree *= 2) {
    for (const char* compile : {"--compile.enable=false", "--compile.enable=true"}) {
      for (const char* mode : kCheckpointingModes) {
        SCOPED_TRACE(fmt::format("degree {} {} {}", degree, compile, mode));
        Pair pair(degree, {compile, mode, "--training.local_batch_size=1"});
        pair.each_parameter(
            [](const std::string& name, const Tensor& mine, const Tensor& whole, int64_t first) {
              EXPECT_TRUE(mine.equal(whole.narrow(0, first, mine.size(0)))) << name;
            });
        // 19 windows: the ranks run out of data at different times.
        EXPECT_NEAR(pair.together.validation_loss(), pair.alone.validation_loss(), 1e-6);
        pair.expect_the_same_step();
      }
    }
  }
}

TEST(Ranks, ARankThatGetsNoTokensStillTakesPart) {
  for (const char* compile : {"--compile.enable=false", "--compile.enable=true"}) {
    Pair pair(world().size(), {compile, "--activation_checkpoint.mode=full"});
    // Channel 0 is positive for every token, no layer changes it, and the routers see nothing else.
    pair.each_parameter(
        [](const std::string& name, const Tensor& mine, const Tensor& whole, int64_t) {
          for (const Tensor& weight : {mine.detach(), whole.detach()}) {
            if (name.ends_with("embed_tokens.weight")) weight.select(1, 0).fill_(0.1);
            if (name.ends_with("o_proj.weight") || name.ends_with("down_proj.weight"))
              weight.select(-2, 0).zero_();
            if (name.ends_with("mlp.gate.weight"))
              weight.zero_().select(1, 0).copy_(at::linspace(1, -1, 8));
          }
        });
    const StepStats stats = pair.expect_the_same_step();
    EXPECT_EQ(stats.load_LE.slice(1, 2).sum().item<int64_t>(), 0);
    for (const compile::RegionReport& report : pair.together.reports()) {
      EXPECT_EQ(report.traces, 1) << report.name;
      EXPECT_EQ(report.fallbacks, 0) << report.name;
    }
  }
}

TEST(Ranks, TwoHundredStepsMakeOneTracePerRegionInEveryMode) {
  if (world().size() > 2) GTEST_SKIP() << "two ranks show it in half the time";
  for (const char* mode : kCheckpointingModes) {
    Pair pair(2, {mode, "--training.steps=200"});
    for (int step = 0; step < 200; ++step) pair.together.step();
    for (const compile::RegionReport& report : pair.together.reports()) {
      EXPECT_EQ(report.traces, 1) << mode << " " << report.name;
      EXPECT_EQ(report.fallbacks, 0) << mode << " " << report.name;
      EXPECT_EQ(report.rows && report.rows->first < report.rows->second,
                report.name == "block.experts");
    }
  }
}

TEST(Ranks, OnlyAWholeBlocksCheckpointRepeatsAnExchange) {
  const auto exchanges = [](const char* compile, const char* mode) {
    static int count = 0;
    count = 0;
    Pair pair(world().size(), {compile, mode});
    const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
      count += std::string_view(call.name()) == "all_to_all";
      return nullptr;
    };
    const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(note));
    pair.together.step();
    at::removeCallback(handle);
    return count;
  };
  for (const char* compile : {"--compile.enable=false", "--compile.enable=true"}) {
    const int least = exchanges(compile, "--activation_checkpoint.mode=none");
    EXPECT_EQ(exchanges(compile, "--activation_checkpoint.mode=selective"), least);
    EXPECT_EQ(exchanges(compile, "--activation_checkpoint.mode=memory_budget"), least);
    EXPECT_EQ(exchanges(compile, "--activation_checkpoint.mode=full"), least + 2 * 3)
        << "tokens, gates and results, in each layer";
  }
}

TEST(Ranks, ReplicasStayBitEqualWhenRanksDriftAndOneRunsEagerly) {
  Pair pair(2, {world().rank() == 1 ? "--compile.enable=false" : "--compile.enable=true",
                "--activation_checkpoint.mode=full"});
  for (int64_t step = 0; step < 12; ++step) {
    std::this_thread::sleep_for(std::chrono::milliseconds((step + world().rank()) % 3 * 5));
    pair.together.step();
  }
  for (const auto& [name, slot] : pair.together.model().named_parameters()) {
    const bool sharded = slot->sharding() == nn::Sharding::kByExpert;
    const Tensor copies = (sharded ? pair.mesh.expert_replicas : pair.mesh.data)
                              .all_gather((*slot)->detach().unsqueeze(0));
    EXPECT_TRUE(copies.eq(copies[0]).all().item<bool>()) << name;
  }
}

TEST(Ranks, ANonFiniteGradientOnOneRankStopsAllBeforeTheUpdate) {
  Pair pair(world().size(), {"--compile.enable=false"});
  const auto parameters = pair.together.model().named_parameters();
  const auto expert = std::ranges::find(parameters, nn::Sharding::kByExpert,
                                        [](const auto& p) { return p.slot->sharding(); });
  if (world().rank() == 1)
    (*expert->slot)->register_hook([](const Tensor& grad) { return grad * NAN; });
  const Tensor before = (*parameters[0].slot)->detach().clone();
  EXPECT_THAT([&] { pair.together.step(); },
              ::testing::ThrowsMessage<JobError>(HasSubstr("gradient norm is nan")));
  EXPECT_TRUE((*parameters[0].slot)->equal(before));
}

TEST(Ranks, ATokenGoesToARankOnceHoweverManyOfItsExpertsAreThere) {
  const parallel::TokenDispatcher dispatcher(2 * world().size(), world().all());
  const parallel::Route route = dispatcher.plan(at::tensor({2, 3, 0, 2}, at::kLong).view({2, 2}));
  EXPECT_EQ(route.send_rows[0], 1);
  EXPECT_EQ(route.send_rows[1], 2);
  const int64_t rows_from_each[] = {1, 3, 0, 0};
  EXPECT_EQ(route.rows_R.numel(), rows_from_each[world().rank()] * world().size());
}

TEST(Ranks, BadInputOnOneRankReachesAll) {
  const auto attempt = [] {
    world().together([] { require(world().rank() != 1, "no such file"); });
  };
  EXPECT_THAT(attempt,
              ::testing::ThrowsMessage<JobError>(::testing::StrEq("no such file (on rank 1)")));
}

TEST(Ranks, WaitingForOneRanksWorkIsNotTimedButACollectiveIs) {
  const auto dawdle = [] {
    std::this_thread::sleep_for(std::chrono::milliseconds(world().rank() == 0 ? 500 : 0));
  };
  const parallel::Group group = world().split(0);
  world().set_timeout(0.01);
  EXPECT_NO_THROW(world().together(dawdle));

  // Rank 0 joins only after the others have given up.
  const Tensor x = at::ones({1});
  std::function<void()> wait;
  if (world().rank() != 0) {
    wait = group.start_all_sum(x);
    EXPECT_THAT(wait, ::testing::ThrowsMessage<std::runtime_error>(HasSubstr("in all-reduce")));
  }
  world().set_timeout(100);
  world().together([] {});
  if (world().rank() == 0) wait = group.start_all_sum(x);
  wait();
  EXPECT_EQ(x.item<int64_t>(), world().size());
}

}  // namespace
}  // namespace switchyard::test
