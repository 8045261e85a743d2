// Every family in every mode, against one eager process. tests/compare holds that to transformers.
#include "tests/families.h"

#include "models/family.h"
#include "tests/gpu/gpu_fixture.h"
#include "tests/parallel/training.h"

namespace switchyard::test {
namespace {

using enum Training::Where;

// A family whose layers another has too takes one mode, and its neighbour the next.
TEST(Families, EachCompilesOnceInEveryCheckpointingMode) {
  for (size_t turn = 0; const std::string& family : kFamilies) {
    const std::span all(kCheckpointingModes);
    const bool is_unlike = std::ranges::count(kUnlikeFamilies, family) > 0;
    for (const char* mode : is_unlike ? all.subspan(0) : all.subspan(turn++ % all.size(), 1)) {
      SCOPED_TRACE(fmt::format("{} {}", family, mode));
      // With Adam's usual epsilon, the rounding in a key bias's gradient would be a whole update.
      const Flags flags{family_flag(family), "--moe.z_loss_coeff=0.01", "--optimizer.eps=1"};
      Training alone(kAlone, flags);
      Training compiled(kOnAllRanks, flags + Flags{mode});
      for (int step = 0; step < 2; ++step) expect_the_same_step(compiled, alone);
      expect_one_trace_per_region(compiled.trainer);
    }
  }
}

TEST(Families, ANameIsTakenOnlyOnceAndNeedsAReader) {
  EXPECT_THROW(models::add_family(models::family_named("llama")), std::invalid_argument);
  EXPECT_THROW(models::add_family({.model_types = {"unread"}}), std::invalid_argument);
  EXPECT_FALSE(models::family_named("unread").read);
}

TEST(Families, TheSmallJobsLearn) {
  EXPECT_EQ(expand_glob("configs/small/*.yaml").size(), kFamilies.size());
  for (const std::string& family : kFamilies) {
    const Scratch scratch;
    const std::string text = scratch.write("text.txt", std::string(999, 'a'));
    const Flags flags{"--data.train=" + text,   "--data.validation=[]",
                      "--compile.enable=false", "--training={seq_len: 8, global_batch_size: 2}",
                      "--job.device=cpu",       "--lr_scheduler.warmup_steps=0"};
    const std::string name = family.substr(0, family.find("_text"));
    const trainer::Inputs inputs(
        trainer::read_job(fmt::format("configs/small/{}.yaml", name), flags), 1);
    EXPECT_EQ(inputs.config.family, family);
    trainer::Trainer trainer(inputs, {});
    const double first = trainer.step().loss;
    EXPECT_LT(trainer.step().loss, first) << family;
  }
}

using GpuFamilies = OnGpu;

TEST_P(GpuFamilies, InBFloat16EachFollowsTheCpuWithoutWaiting) {
  for (const std::string& family : kFamilies) {
    SCOPED_TRACE(family);
    const Flags flags{family_flag(family), "--training={seq_len: 8, global_batch_size: 2}",
                      "--compile.enable=false", "--moe.aux_loss_scope=batch"};
    Training cpu(kAlone, flags);
    Training here(kOnAllRanks, flags, gpu());
    EXPECT_NEAR(here.trainer.step().loss / cpu.trainer.step().loss, 1, 5e-3);
    EXPECT_EQ(count_syncs(gpu(), [&] { here.trainer.start_step(); }) == 0, never_waits(gpu()));
  }
}

RUN_ON_GPUS(GpuFamilies);

// These run under mpirun.
void expect_like_one_process(const Flags& job, const std::map<int64_t, Words>& layouts) {
  for (const std::string& words : layouts.at(world().size())) {
    SCOPED_TRACE(words);
    Training alone(kAlone, job);
    Flags flags = job + layout(words);
    if (alone.inputs.config.num_experts == 0) flags = flags + layout("expert=1");
    Training together(kOnAllRanks, flags);
    expect_close(together.weights(), alone.weights(), 0);
    expect_the_same_step(together, alone);
    EXPECT_NEAR(together.trainer.step().loss / alone.trainer.step().loss, 1, 1e-5);
    expect_one_trace_per_region(together.trainer);
  }
}

TEST(Layouts, EveryFamilyMatchesOneProcess) {
  for (const char* family : kUnlikeFamilies) {
    SCOPED_TRACE(family);
    expect_like_one_process(
        {family_flag(family, {{"intermediate_size", 37}}), "--moe.z_loss_coeff=0.01"},
        {{2,
          {"tensor=2 expert=2 --activation_checkpoint.mode=selective",
           "context=2 --compile.enable=false", "pipeline=2 microbatch=4 --compile.enable=false"}},
         {4, {"replicate=2 expert=2 --compile.enable=false --moe.max_rows_per_round=32"}},
         {8,
          {"tensor=2 context=2 pipeline=2 expert=4 microbatch=8 "
           "--activation_checkpoint.mode=full"}}});
  }
}

TEST(Layouts, SoDoesAPredictionLayer) {
  for (const char* family : {"glm_moe_dsa", "qwen3_5_moe_text"}) {
    expect_like_one_process(
        {family_flag(family), "--mtp.loss_coeff=0.3", "--moe.aux_loss_scope=batch",
         "--moe.aux_loss_coeff=0.1", "--compile.enable=false"},
        {{2, {"shard=2", "tensor=2 expert=2", "context=2", "pipeline=2 microbatch=4"}},
         {4, {"pipeline=2 expert=2 microbatch=2 --activation_checkpoint.mode=full"}},
         {8, {"tensor=2 context=2 pipeline=2 microbatch=4"}}});
  }
}

TEST(Layouts, SoDoesBalancingOverTheGlobalBatch) {
  expect_like_one_process(
      {family_flag("deepseek_v3", {{"num_hidden_layers", 4}}), "--moe.aux_loss_scope=batch",
       "--compile.enable=false"},
      {{2, {"shard=2", "tensor=2", "pipeline=2 schedule=Interleaved1F1B microbatch=4"}},
       {4, {"replicate=2 expert=2 --training.local_batch_size=1"}},
       {8, {"tensor=2 context=2 pipeline=2 microbatch=4"}}});
}

}  // namespace
}  // namespace switchyard::test
