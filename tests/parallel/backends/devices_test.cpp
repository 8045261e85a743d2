// Communication between devices. The same bodies run through NCCL where there is a card, and
// through the back end of deferred.h: `LoopBack` in one process, `Deferred` under mpirun.
#include <gtest/gtest-spi.h>
#include <torch/csrc/autograd/autograd.h>

#include <thread>

#include "kernels/gpu/cuda_driver.h"
#include "nn/flat_buffer.h"
#include "parallel/expert_parallel.h"
#include "parallel/pipeline.h"
#include "tests/gpu/gpu_fixture.h"
#include "tests/launch/jobs.h"
#include "tests/parallel/deferred.h"
#include "tests/parallel/training.h"

namespace switchyard::test {
namespace {

using parallel::Group;
using parallel::Pending;
using parallel::Traffic;

// Small whole numbers, whose sums are exact in every type, that differ with rank and position.
Tensor rows_of(int64_t rank, int64_t rows, at::ScalarType dtype) {
  return ((at::arange(rows * 3) * 7 + rank * 13) % 251).view({rows, 3}).to(dtype);
}

void expect_collectives(const Group& group, at::Device device, int64_t rows, at::ScalarType dtype) {
  SCOPED_TRACE(c10::str(rows, " rows of ", dtype, " in a group of ", group.size()));
  const int64_t me = group.rank();
  const auto of = [&](int64_t rank, int64_t parts) { return rows_of(rank, parts * rows, dtype); };
  // Rank 1 gets nothing from this exchange.
  const auto part = [&](int64_t from, int64_t to) {
    return of(from * 5 + to, to == 1 ? 0 : 1 + (from + to) % 2);
  };
  const Tensor shard = rows_of(9, rows, at::kFloat);
  Tensor scattered = shard.clone();
  Tensors each;
  Tensors sent;
  Tensors received;
  std::vector<int64_t> send_rows;
  std::vector<int64_t> receive_rows;
  for (int64_t r = 0; r < group.size(); ++r) {
    each.push_back(of(r, 1));
    scattered += of(r, group.size()).narrow(0, me * rows, rows);
    send_rows.push_back(sent.emplace_back(part(me, r)).size(0));
    receive_rows.push_back(received.emplace_back(part(r, me)).size(0));
  }
  const auto expect = [&](const char* name, const Tensor& got, const Tensor& want) {
    EXPECT_EQ(got.device(), device) << name;
    EXPECT_TRUE(close(got.cpu(), want, 0)) << name;
  };

  if (dtype != at::kBFloat16)
    expect("sum", group.all_sum(of(me, 1).to(device)), at::stack(each).sum(0));
  expect("gather", group.all_gather(of(me, 1).to(device)), at::cat(each));
  const Tensor whole = at::zeros_like(at::cat(each)).to(device);
  const Tensor mine = whole.narrow(0, me * rows, rows).copy_(each[me]);
  group.start_all_gather(whole, mine)();
  expect("gather in place", whole, at::cat(each));
  group.broadcast(mine, group.size() - 1);
  expect("broadcast", mine, each.back());
  const Tensor sum = shard.clone().to(device);
  group.start_add_scattered(sum, of(me, group.size()).to(device))();
  expect("scatter", sum, scattered);
  expect("exchange", group.all_to_all(at::cat(sent).to(device), send_rows, receive_rows),
         at::cat(received));
  EXPECT_TRUE(group.all_gather(each[me]).equal(at::cat(each))) << "host tensors";
}

void expect_every_collective(const Group& group, at::Device device) {
  ASSERT_TRUE(group.communicates() && group.works_in_background());
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kLong, at::kBFloat16}) {
    for (const int64_t rows : {0, 5, 5'000}) expect_collectives(group, device, rows, dtype);
  }
}

// As FSDP does it: inputs are dropped at once, and outputs have memory only around their use.
void expect_safe_reuse_of_memory(const Group& group, at::Device device) {
  constexpr int64_t kSize = 1 << 18;
  const auto options = at::TensorOptions(at::kFloat).device(device);
  const Tensor whole = at::empty({group.size() * kSize}, options);
  const Tensor total = at::zeros({kSize}, options);
  Pending scatter = [] {};
  for (int round = 1; round <= 10; ++round) {
    nn::free_storage(whole);
    at::full(whole.sizes(), NAN, options);
    nn::allocate_storage(whole);
    const Pending gather = group.start_all_gather(whole, at::full({kSize}, round, options));
    at::full({kSize}, NAN, options);  // It would take the input's memory, were that free.
    gather();
    std::exchange(scatter, group.start_add_scattered(total, whole * 2))();
  }
  scatter();
  EXPECT_TRUE(total.cpu().eq(110 * group.size()).all().item<bool>());
}

// Expert e multiplies by e + 1, so that results and gradients follow from a token's choices alone.
void expect_expert_exchange(const Group& group, at::Device device) {
  const int64_t experts = 4 * group.size();
  at::manual_seed(group.rank());
  const Tensor choice_TK = std::get<1>(at::rand({50, experts}).topk(3));
  const Tensor x_TD = leaf({50, 8});
  const Tensor gate_TK = leaf({50, 3});
  const Tensor weight_TD = at::randn({50, 8});
  const Tensor want_TD = x_TD * (gate_TK * (choice_TK + 1)).sum(1, true);
  (want_TD * weight_TD).sum().backward();

  for (const parallel::DispatchLimits& limits :
       {parallel::DispatchLimits{}, {.chunks = 3}, {.max_rows = 20 * group.size()}}) {
    const parallel::TokenDispatcher dispatcher(experts, group, limits);
    const Tensor x = x_TD.detach().to(device).requires_grad_();
    const Tensor gate = gate_TK.detach().to(device).requires_grad_();
    const parallel::DispatchPlan plan = dispatcher.plan(choice_TK.to(device).unsqueeze(0));
    EXPECT_EQ(plan.in_rounds, limits.max_rows.has_value());
    Tensors results;
    int64_t first = 0;
    for (const parallel::Route& route : plan.routes) {
      const auto own = [&](const Tensor& all) { return all.narrow(0, first, route.num_tokens); };
      const auto [x_UD, rows_R, gate_R, offsets_L, inverse_UK] =
          dispatcher.dispatch(own(x), own(gate), route)();
      EXPECT_LE(rows_R.numel(), limits.max_rows.value_or(INT_MAX));
      const Tensor row_R1 = at::arange(rows_R.numel(), rows_R.options()).unsqueeze(1);
      const Tensor factor_R = (row_R1 >= offsets_L).sum(1) + (4 * group.rank() + 1);
      const Tensor y_RD = x_UD.index_select(0, rows_R) * (gate_R * factor_R).unsqueeze(1);
      results.push_back(
          dispatcher.combine(at::zeros_like(x_UD).index_add(0, rows_R, y_RD), route)());
      first += route.num_tokens;
    }
    const Tensor got_TD = at::cat(results);
    (got_TD * weight_TD.to(device)).sum().backward();
    EXPECT_TRUE(close(got_TD.detach().cpu(), want_TD, 1e-6));
    EXPECT_TRUE(close(x.grad().cpu(), x_TD.grad(), 1e-6));
    EXPECT_TRUE(close(gate.grad().cpu(), gate_TK.grad(), 1e-6));
  }
}

// Stage s maps x to 2x + s, and the loss of microbatch m is m times the last result.
void expect_pipeline(const Group& group, at::Device device, parallel::Degrees::Schedule kind,
                     int64_t count) {
  SCOPED_TRACE(c10::str("schedule ", static_cast<int>(kind), " on ", group.size(), " ranks, ",
                        count, " microbatches"));
  const parallel::PipelineSchedule schedule({.pipeline = group.size(), .pipeline_schedule = kind},
                                            /*flush=*/4);
  const int64_t stages = schedule.num_stages();
  const auto options = at::TensorOptions(at::kDouble).device(device);
  const Tensor start = at::zeros({count}, options).requires_grad_();
  const Tensor ends = at::zeros({count}, options);
  parallel::StageWork work{
      .forward = [&](const parallel::Pass& pass, const Tensor& x) -> parallel::StageWork::Result {
        const int64_t m = pass.microbatch;
        const Tensor y = (x.defined() ? x : start[m] + m) * 2 + pass.stage;
        if (pass.stage < stages - 1) return {y, y * 0};
        ends[m].add_(y.detach());
        return {{}, y * m};
      },
      .make_buffer = [&] { return at::empty({}, options); }};
  parallel::run_pipeline(schedule, group, count, work);
  work.backward = [](const Tensors& roots, const Tensors& gradients, bool) {
    torch::autograd::backward(roots, gradients);
  };
  parallel::run_pipeline(schedule, group, count, work);

  const double gain = std::exp2(stages);
  const Tensor m = at::arange(count, at::kDouble);
  if (group.rank() == 0) {
    EXPECT_TRUE(start.grad().cpu().equal(m * gain));
  }
  if (group.rank() == group.size() - 1) {
    EXPECT_TRUE(ends.cpu().equal(2 * (m * gain + gain - stages - 1)));
  }
}

void expect_every_pipeline(const Group& group, at::Device device) {
  using enum parallel::Degrees::Schedule;
  for (const auto kind : {kGPipe, k1F1B, kInterleaved1F1B}) {
    for (const int64_t count : {1, 3, 8, 11}) expect_pipeline(group, device, kind, count);
  }
}

const Flags kSmall = layout(
    "--compile.enable=false --training.seq_len=4 --training.global_batch_size=4 "
    "--model.config.moe_intermediate_size=16");
const Flags kPlain = kSmall + Flags{"--training.mixed_precision_param=float32"};

void expect_a_sharded_step(at::Device device) {
  for (const char* words : {"--activation_checkpoint.mode=full", "--moe.max_rows_per_round=12"}) {
    SCOPED_TRACE(words);
    Training alone(Training::kAlone, kPlain, device);
    Training sharded(Training::kLoopedBack, kPlain + layout(words), device);
    expect_the_same_step(sharded, alone);
    for (const nn::Piece& piece : sharded.trainer.pieces())
      EXPECT_EQ((*piece.parameter.slot)->storage().nbytes(), 0) << "only the shards have memory";
  }
}

// In a step of the two-layer model that is not the first. In float32, the experts would add theirs.
int64_t syncs_in_a_step(Training::Where where, const std::string& words, at::Device device) {
  Training training(where, kSmall + layout(words), device);
  training.trainer.step();
  const int64_t before = host_syncs();
  training.trainer.start_step();
  return host_syncs() - before;
}

void expect_a_probe_to_see_the_end(parallel::DeviceFabric& fabric) {
  const parallel::BackendPtr backend = fabric.connect(Group(), {world().rank()});
  Tensors tensors{at::ones({4}, fabric.device())};
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor(
      tensors[0].getIntrusivePtr());
  parallel::WorkPtr work = backend->allreduce(tensors);
  const parallel::DeviceFabric::Probe has_ended = fabric.probe(*work);
  work->wait();
  EXPECT_EQ(tensors[0].sum().item<float>(), 4);
  EXPECT_TRUE(has_ended());
  work.reset();
  tensors.clear();
  EXPECT_TRUE(tensor.expired());
  backend->shutdown();
}

// With one card these go through groups of one rank. Under a launcher they also join all ranks.
class NcclOnCuda : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!why_no_card().empty()) GTEST_SKIP() << why_no_card();
    if (kernels::count_cuda_cards() < world().local_size()) GTEST_SKIP() << "a rank has no GPU";
    world().use_device(device_);
    groups_ = {world().loop_back()};
    if (world().size() > 1) groups_.push_back(world().all());
  }
  void TearDown() override { world().use_fabric(nullptr); }

  at::Device device_{at::kCUDA, static_cast<at::DeviceIndex>(world().local_rank())};
  std::vector<Group> groups_;
};

TEST_F(NcclOnCuda, CarriesEveryCollective) {
  for (const Group& group : groups_) expect_every_collective(group, device_);
}

TEST_F(NcclOnCuda, KeepsMemoryUntilItsStreamIsDone) {
  for (const Group& group : groups_) expect_safe_reuse_of_memory(group, device_);
}

TEST_F(NcclOnCuda, ExchangesTokensAndTheirGradients) {
  for (const Group& group : groups_) expect_expert_exchange(group, device_);
}

TEST_F(NcclOnCuda, CarriesAShardedTrainingStep) { expect_a_sharded_step(device_); }

TEST_F(NcclOnCuda, RunsEveryPipeline) {
  if (world().size() == 1) GTEST_SKIP() << "messages need two ranks, with a GPU each";
  expect_every_pipeline(world().all(), device_);
}

TEST_F(NcclOnCuda, TellsWhenAnOperationHasEnded) {
  expect_a_probe_to_see_the_end(*parallel::open_nccl(device_, /*one_node=*/true));
}

TEST(LoopBack, CarriesEveryCollective) {
  const DeferredDevice deferred;
  expect_every_collective(world().loop_back(), deferred.device);
}

TEST(LoopBack, KeepsMemoryUntilTheWait) {
  const DeferredDevice deferred;
  expect_safe_reuse_of_memory(world().loop_back(), deferred.device);
}

TEST(LoopBack, ExchangesTokensAndTheirGradients) {
  const DeferredDevice deferred;
  expect_expert_exchange(world().loop_back(), deferred.device);
}

TEST(LoopBack, CarriesAShardedTrainingStep) {
  const DeferredDevice deferred;
  expect_a_sharded_step(deferred.device);
}

TEST(Routing, WithoutExpertParallelismTheHostNeverWaitsWhateverTheLimits) {
  for (const char* words : {"--moe.capacity_factor=1", "--moe.max_rows_per_round=12",
                            "--moe.capacity_factor=1 --moe.max_rows_per_round=12"}) {
    EXPECT_EQ(syncs_in_a_step(Training::kAlone, words, simulated_gpu()), 0) << words;
    Training on_device(Training::kAlone, kPlain + layout(words), simulated_gpu());
    Training on_cpu(Training::kAlone, kPlain + layout(words));
    expect_the_same_step(on_device, on_cpu);
  }
}

TEST(LoopBack, TellsWhenAnOperationHasEnded) {
  const DeferredDevice deferred;
  expect_a_probe_to_see_the_end(*deferred_fabric(deferred.device));
}

TEST(Deferred, CarriesEveryCollective) {
  const DeferredDevice deferred;
  expect_every_collective(world().all(), deferred.device);
  expect_safe_reuse_of_memory(world().split(0, Traffic::kBackground), deferred.device);
}

TEST(Deferred, ExchangesTokensAndTheirGradients) {
  const DeferredDevice deferred;
  expect_expert_exchange(world().all(), deferred.device);
}

TEST(Deferred, RunsEveryPipelineOnAnEvenOrOddNumberOfRanks) {
  const DeferredDevice deferred;
  expect_every_pipeline(world().size() < 8 ? world().all() : world().split(world().rank() < 3),
                        deferred.device);
}

TEST(Deferred, TheHostWaitsOnceForEachLayerOfSplitExpertsAndForNothingElse) {
  if (world().size() > 2) GTEST_SKIP() << "two ranks show it";
  const DeferredDevice deferred;
  for (const char* words :
       {"expert=2 chunks=1", "expert=2 chunks=3 --moe.capacity_factor=1",
        "expert=2 --activation_checkpoint.mode=full", "expert=2 --moe.max_rows_per_round=9999"}) {
    EXPECT_EQ(syncs_in_a_step(Training::kOnAllRanks, words, deferred.device), 2) << words;
  }
  // Only a layer over the cap also waits for each token's rows, and then for its rounds' sizes.
  EXPECT_EQ(syncs_in_a_step(Training::kOnAllRanks, "expert=2 --moe.max_rows_per_round=12",
                            deferred.device),
            6);
  for (const char* words : {"shard=2", "replicate=2", "tensor=2 --moe.capacity_factor=1",
                            "context=2 --moe.capacity_factor=1", "pipeline=2 microbatch=2"}) {
    EXPECT_EQ(syncs_in_a_step(Training::kOnAllRanks, words, deferred.device), 0) << words;
  }
}

TEST(Deferred, SavesFromTheDeviceWhatOneProcessSaves) {
  const DeferredDevice deferred;
  Training alone(Training::kAlone, kPlain);
  Training together(Training::kOnAllRanks, kPlain + layout("tensor=2 expert=2"), deferred.device);
  for (const auto& [name, weight] : together.weights()) EXPECT_TRUE(weight.is_cpu()) << name;
  for (Training* training : {&alone, &together}) training->trainer.save(training->scratch / "file");
  if (world().rank() != 0) return;
  EXPECT_TRUE(MappedFile(together.scratch / "file").bytes() ==
              MappedFile(alone.scratch / "file").bytes());
}

TEST(Deferred, GroupsWithTheSameRanksShareTwoBackEndsAndAllAreShutDown) {
  {
    const DeferredDevice deferred;
    for (int i = 0; i < 2; ++i) parallel::Mesh(world(), {.expert = world().size()});
    EXPECT_EQ(open_deferred_backends(), 2);
  }
  EXPECT_EQ(open_deferred_backends(), 0);
  EXPECT_EQ(world().all().all_sum(at::ones({1})).item<int64_t>(), world().size());
}

TEST(Deferred, PoisonsAnOutputUntilItsOwnWait) {
  const DeferredDevice deferred;
  const Group& all = world().all();
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kLong}) {
    const Tensor x = at::ones({2}, dtype).to(deferred.device);
    const Tensor out = x.repeat(all.size());
    const Pending wait = all.start_all_gather(out, x);
    all.all_gather(x);
    const Tensor early = out.cpu();
    EXPECT_TRUE((dtype == at::kLong ? early > INT_MAX : early.isnan()).all().item<bool>());
    wait();
    EXPECT_TRUE(out.cpu().eq(1).all().item<bool>());
  }
}

TEST(Deferred, CatchesATensorThatIsTouchedBeforeTheWaitAndAWaitThatIsForgotten) {
  const DeferredDevice deferred;
  const auto gather = [&](const std::function<void(const Tensor&, const Tensor&)>& meanwhile) {
    const Tensor x = at::ones({2}, deferred.device);
    const Tensor out = x.repeat(world().size());
    const Pending wait = world().all().start_all_gather(out, x);
    meanwhile(out, x);
    wait();
  };
  EXPECT_NONFATAL_FAILURE(gather([](auto&, auto& x) { x.zero_(); }), "written to before the wait");
  EXPECT_NONFATAL_FAILURE(gather([](auto& out, auto&) { out.zero_(); }), "written to before");
  EXPECT_NONFATAL_FAILURE(gather([](auto&, auto& x) { nn::free_storage(x); }), "freed before");
  EXPECT_NONFATAL_FAILURE((void)world().all().start_all_sum(at::ones({2}, deferred.device)),
                          "all-reduce was never waited for");
}

TEST(Watchdog, NamesAStalledRankWhileTheHostsWaitForTheirDevices) {
  if (world().size() > 1) {
    const DeferredDevice deferred;
    world().together([] {});
    world().set_timeout(1);
    Pending sum;
    if (world().rank() != 1) sum = world().all().start_all_sum(at::ones({1}, deferred.device));
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
  Job run(Launcher::kSrun, 3, this_test());
  EXPECT_THAT(run.wait(), ::testing::Each(1));
  EXPECT_THAT(run.output(), HasSubstr("error: rank 1 stalled (busy outside communication): the job "
                                      "waited 1 s in all-reduce"));
}

TEST(Watchdog, CatchesMessagesThatOnlyABufferWouldLetThrough) {
  if (world().size() > 1) {
    const DeferredDevice deferred;
    world().together([] {});
    world().set_timeout(1);
    const int64_t other = 1 - world().rank();
    const Pending send = world().all().start_send(at::ones({1}, deferred.device), other);
    world().all().start_receive(at::ones({1}, deferred.device), other)();
    return send();
  }
  Job run(Launcher::kSrun, 2, this_test());
  EXPECT_THAT(run.wait(), ::testing::Each(1));
  EXPECT_THAT(run.output(), HasSubstr("error: ranks have waited 1 s for each other"));
}

}  // namespace
}  // namespace switchyard::test
