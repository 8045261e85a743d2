// Whole steps and stages on a GPU, against the CPU.
#include "tests/parallel/training.h"
#include "base/error.h"
#include "models/inference.h"
#include "models/loaded_model.h"
#include "tests/gpu/gpu_fixture.h"
#include "trainer/run.h"

namespace switchyard::test {
namespace {

using enum Training::Where;
using GpuTraining = OnGpu;

const Flags kFloat32{"--training.mixed_precision_param=float32"};
const Flags kTwoPasses{"--training.local_batch_size=4", "--moe.load_balance_coeff=0.01"};

TEST_P(GpuTraining, InFloat32StepsMatchTheCpu) {
  for (const char* words :
       {"--compile.enable=false", "--compile.verify", "--activation_checkpoint.mode=full",
        "--moe.capacity_factor=1 --model.config.tie_word_embeddings"}) {
    SCOPED_TRACE(words);
    const Flags flags = kFloat32 + kTwoPasses + layout(words);
    Training cpu(kAlone, flags);
    Training here(kOnAllRanks, flags, gpu());
    expect_close(here.weights(), cpu.weights(), 0);
    expect_the_same_step(here, cpu);
    for (int step = 0; step < 2; ++step)
      EXPECT_NEAR(here.trainer.step().loss / cpu.trainer.step().loss, 1, 1e-5);
    EXPECT_NEAR(here.trainer.validation_loss() / cpu.trainer.validation_loss(), 1, 1e-5);
    expect_one_trace_per_region(here.trainer);
  }
}

// The bound is that in docs/parallelism.md.
TEST_P(GpuTraining, ByDefaultItIsBFloat16AndNeverWaitsForTheDevice) {
  std::vector<std::string> settings{"--compile.enable=false", "--moe.capacity_factor=1.5"};
  settings.insert(settings.end(), std::begin(kCheckpointingModes), std::end(kCheckpointingModes));
  for (const std::string& setting : settings) {
    SCOPED_TRACE(setting);
    Training cpu(kAlone, kTwoPasses + Flags{setting});
    Training here(kOnAllRanks, kTwoPasses + Flags{setting}, gpu());
    EXPECT_EQ(here.inputs.compute_dtype, at::kBFloat16);
    EXPECT_NEAR(here.trainer.step().loss / cpu.trainer.step().loss, 1, 5e-3);
    EXPECT_EQ(count_syncs(gpu(), [&] { here.trainer.start_step(); }) == 0, never_waits(gpu()));
    EXPECT_NEAR(here.trainer.finish_step().loss / cpu.trainer.step().loss, 1, 5e-3);
    expect_one_trace_per_region(here.trainer);
  }
}

// AdamW writes the bfloat16 copy, and anything else that changes a weight must still reach it.
TEST_P(GpuTraining, TheModelAlwaysComputesWithItsMasterWeightsRounded) {
  for (const char* words : {"--optimizer.name=AdamW", "--optimizer.name=Muon"}) {
    SCOPED_TRACE(words);
    Training here(kAlone, layout(words) + Flags{"--compile.enable=false"}, gpu());
    const auto expect_current = [&] {
      here.trainer.validation_loss();
      for (const nn::Piece& piece : here.trainer.pieces()) {
        const Tensor& used = **piece.parameter.slot;
        EXPECT_TRUE(close(used.detach().flatten(), piece.values.cpu().to(used.dtype()), 0))
            << piece.parameter.name;
      }
    };
    here.trainer.step();
    expect_current();
    here.trainer.step();
    here.trainer.pieces().front().values.mul_(2);
    expect_current();
    here.trainer.step();
    here.trainer.pieces().front().values.variable_data().mul_(2);  // As resuming does, unseen.
    here.trainer.go_on_from(here.trainer.progress());
    expect_current();
  }
}

TEST_P(GpuTraining, TheDeviceSkipsEveryUpdateFromTheFirstThatIsNotFinite) {
  Training here(kOnAllRanks, kTwoPasses, gpu());
  here.trainer.start_step();
  const Tensor gain = here.trainer.pieces().back().values.slice(0, 0, 1);
  const Tensor healthy = gain.clone();
  const Named before = here.weights();
  const Tensor bias = here.trainer.expert_bias().clone();
  gain.fill_(INFINITY);
  here.trainer.start_step();
  gain.copy_(healthy);
  here.trainer.start_step();
  EXPECT_THAT([&] { here.trainer.finish_step(); },
              ::testing::ThrowsMessage<JobError>(HasSubstr("at step 2")));
  expect_close(here.weights(), before, 0);
  EXPECT_TRUE(close(here.trainer.expert_bias(), bias, 0));
}

TEST_P(GpuTraining, AJobWaitsOnlyToLogAndItsModelIsQuantizedScoredAndSampledThere) {
  const Scratch scratch;
  const auto syncs_of_a_job = [&](const Flags& flags) {
    fs::remove_all(scratch / "out");
    const trainer::Inputs inputs(
        tiny_job(scratch,
                 Flags{"--metrics.log_freq=100", "--training.mixed_precision_param=auto"} + flags),
        1, 1, gpu());
    return count_syncs(gpu(), [&] { trainer::run_job(inputs, world()); });
  };
  if (gpu().is_cuda()) syncs_of_a_job({"--training.steps=2"});  // LibTorch may wait on first use.
  EXPECT_EQ(syncs_of_a_job({"--training.steps=4"}) == syncs_of_a_job({"--training.steps=2"}),
            never_waits(gpu()));
  syncs_of_a_job(
      {"--quantize={enable: true, group_size: 32, iters: 8, nsamples: 8, eval_nsamples: 4}"});
  EXPECT_TRUE(read_json_lines(scratch / "out/metrics.jsonl").back().contains("peak_gpu_mb"));

  const nlohmann::json report = read_json_object(scratch / "out/quantized/quantize.json");
  EXPECT_EQ(report["settings"]["amp"], true);
  EXPECT_LT(report["blocks"][0]["loss"], report["blocks"][0]["rtn_loss"]);
  for (const nlohmann::json& region : report["regions"]) EXPECT_EQ(region["fallbacks"], 0);

  const trainer::Inputs inputs(tiny_job(scratch), 1);
  const std::vector<int64_t> windows{0, 1, 2};
  const fs::path folder = scratch / "out/quantized";
  const models::LoadedModel cpu(folder, "model");
  const models::LoadedModel wide(folder, "model", gpu());
  const models::LoadedModel narrow(folder, "model", gpu(), at::kBFloat16);
  const auto loss = [&](const models::LoadedModel& loaded) {
    return models::evaluate(*loaded.model, inputs.train, windows).loss;
  };
  EXPECT_NEAR(loss(wide) / loss(cpu), 1, 1e-5);
  EXPECT_NEAR(loss(narrow) / loss(cpu), 1, 5e-3);
  const models::Sampling sampling{.max_new_tokens = 4};
  EXPECT_EQ(models::generate(*wide.model, {1, 2}, sampling),
            models::generate(*cpu.model, {1, 2}, sampling));
  EXPECT_EQ(models::generate(*narrow.model, {1, 2}, sampling).size(), 4);
}

TEST_P(GpuTraining, AProfileTimesEachOperatorAndOnACardEachKernel) {
  const Scratch scratch;
  const Flags flags{"--training.steps=2", "--profiling={enable_profiling: true, profile_freq: 1}"};
  trainer::run_job(trainer::Inputs(tiny_job(scratch, flags), 1, 1, gpu()), world());
  for (const char* step : {"iteration_1", "iteration_2"}) {
    const auto calls_of = [&](const char* file, const char* name) {
      const nlohmann::json trace = read_json_object(scratch / "out/profile_traces" / step / file);
      return std::ranges::count_if(trace["traceEvents"], [&](const nlohmann::json& event) {
        return event.value("name", "").starts_with(name);
      });
    };
    const auto updates = calls_of("rank0_trace.json", "switchyard::adamw");
    EXPECT_GT(updates, 0);
    if (!gpu().is_cuda()) continue;
    EXPECT_EQ(calls_of("rank0_kernels.json", "adamw"), updates);
  }
}

RUN_ON_GPUS(GpuTraining);

}  // namespace
}  // namespace switchyard::test
