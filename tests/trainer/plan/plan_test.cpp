#include "trainer/plan/plan.h"

#include <ranges>

#include "base/text.h"
#include "tests/compile/compare.h"
#include "tests/words.h"
#include "trainer/inputs.h"

namespace switchyard::test {
namespace {

Json plan_of_deepseek(const Words& flags, int64_t ranks = 2048) {
  return trainer::plan_job(
      trainer::read_job("configs/deepseek_v3.yaml",
                        Words{"--job.device=cuda", "--data.train=absent.jsonl"} + flags),
      {.world_size = ranks});
}

TEST(Planner, StateIsSixteenBytesAParameterAndTheKindsAddUp) {
  const Json plan = plan_of_deepseek({"--parallelism.pipeline_parallel_degree=1"});
  const Json& memory = plan["memory_mb"];
  EXPECT_NEAR(plan["parameters"].get<double>(), 671e9, 1e8);
  EXPECT_NEAR(memory["weights"].get<double>() + memory["gradients"].get<double>() +
                  memory["optimizer"].get<double>(),
              16 * plan["parameters"].get<double>() / 2048 / 0x1p20, 0.01);
  double sum = 0;
  for (const Json& size : memory) sum += size.get<double>();
  EXPECT_NEAR(sum, plan["peak_memory_mb"].get<double>(), 0.01);
}

TEST(Planner, EachListedLayoutFitsAndItsFlagsGiveIt) {
  double last = 0;
  const Json layouts = plan_of_deepseek({})["layouts"];
  ASSERT_EQ(layouts.size(), 5);
  for (const Json& each : layouts) {
    Words flags;
    for (const auto word : std::views::split(each["flags"].get_ref<const std::string&>(), ' '))
      flags.emplace_back(word.begin(), word.end());
    const Json again = plan_of_deepseek(flags);
    EXPECT_EQ(again["fits"], true);
    for (const char* key : {"layout", "peak_memory_mb", "step_seconds"})
      EXPECT_EQ(again[key], each[key]);
    EXPECT_LE(std::exchange(last, each["step_seconds"].get<double>()), each["step_seconds"]);
  }
  EXPECT_THAT(
      trainer::describe_plan(plan_of_deepseek({"--parallelism.expert_parallel_degree=8"}, 64)),
      AllOf(HasSubstr("too much"), HasSubstr("No layout")));
}

TEST(Planner, TakesTheFewestRanksByDefault) {
  EXPECT_EQ(trainer::plan_job(trainer::read_job("configs/quickstart.yaml", {}), {})["world_size"],
            2);
}

TEST(Planner, TheManualShowsWhatItPrints) {
  const trainer::Job job =
      trainer::read_job("configs/deepseek_v3.yaml", Words{"--job.device=cuda"});
  EXPECT_THAT(
      read_text("docs/planning.md"),
      HasSubstr(trainer::describe_plan(trainer::plan_job(job, {.world_size = 2048, .top = 2}))));
}

TEST(Planner, EveryShippedGpuJobFitsTheMachinesThatItsHeaderNames) {
  const std::map<std::string, trainer::Cluster> clusters{
      {"configs/deepseek_v3.yaml", {.world_size = 512}},
      {"configs/h100_1b.yaml", {.world_size = 1}},
      {"configs/mixtral_8x7b.yaml", {.world_size = 16}},
      {"configs/olmoe_1b_7b.yaml", {.world_size = 8}},
      {"configs/qwen3_5_35b_a3b.yaml", {.world_size = 16}},
      {"configs/qwen3_30b_a3b.yaml", {.world_size = 8, .host_memory_gib = 512}}};
  for (const fs::path& file : fs::recursive_directory_iterator("configs")) {
    if (file.extension() != ".yaml") continue;
    SCOPED_TRACE(file);
    const std::string text = read_text(file);
    ASSERT_EQ(text.find(" GB") < text.find("job:"), clusters.contains(file));
    if (!clusters.contains(file)) continue;
    trainer::Cluster cluster = clusters.at(file);
    cluster.gpu = "h100";
    const Json plan = trainer::plan_job(trainer::read_job(file, {}), cluster);
    EXPECT_EQ(plan["fits"], true);
    EXPECT_TRUE(plan["pinned_mb"] == 0 || plan["pinned_fits"] == true);
    std::string command =
        fmt::format("plan {} --gpu h100 --world-size {}", file.string(), *cluster.world_size);
    if (cluster.host_memory_gib)
      command += fmt::format(" --host-memory-gib {}", *cluster.host_memory_gib);
    EXPECT_THAT(text, HasSubstr(command + "\n"));
    EXPECT_THAT(text, HasSubstr(fmt::format("predicts {:.0f} GiB",
                                            plan["peak_memory_mb"].get<double>() / 1024)));
  }
}

Json plan_of_qwen(trainer::Cluster cluster, const Words& flags = {}) {
  cluster.world_size = 8;
  cluster.top = 0;
  return trainer::plan_job(
      trainer::read_job("configs/qwen3_30b_a3b.yaml", Words{"--job.device=cpu"} + flags), cluster);
}

TEST(Planner, PlansForAGpuThatThisMachineLacks) {
  const Json plan = plan_of_qwen({.gpu = "H200"}, {"--parallelism.expert_parallel_degree=8"});
  EXPECT_EQ(plan["dtype"], "bfloat16");
  EXPECT_EQ(plan["memory_limit_mb"], 139 * 1024);
  EXPECT_EQ(plan["memory_mb"]["nccl"], 2 * 832 + 1344);
  EXPECT_EQ(plan_of_qwen({.gpu = "l40s"})["fits"], false);
  EXPECT_EQ(plan_of_qwen({})["memory_mb"]["nccl"], 0);
  EXPECT_THAT(rejection([] { plan_of_qwen({.gpu = "h1000"}); }),
              AllOf(HasSubstr("--gpu h1000"), HasSubstr("h100, h100-nvl")));
  EXPECT_THAT(rejection([] { plan_of_qwen({.gpu = "a100-40gb"}); }), HasSubstr("--memory-gib"));
}

TEST(Planner, CountsTheHostMemoryThatAsynchronousSavesPin) {
  const Json plan = plan_of_qwen({.gpu = "h100", .host_memory_gib = 384});
  EXPECT_NEAR(plan["pinned_mb"], 12 * plan["parameters"].get<double>() / 8 / 0x1p20, 8);
  EXPECT_THAT(trainer::describe_plan(plan),
              HasSubstr("42.7 GiB a rank, 341.2 GiB a machine, which is too much"));
  EXPECT_EQ(plan_of_qwen({.gpu = "h100"}, {"--checkpoint.async_mode=disabled"})["pinned_mb"], 0);
}

TEST(Planner, TheLargestStageMayBeInTheMiddle) {
  // Stages 0, 1 and 31 have at most one layer of 256 experts, and the others two.
  const Json plan =
      plan_of_deepseek({"--parallelism.pipeline_parallel_degree=32",
                        "--model.config.vocab_size=1024", "--model.config.intermediate_size=2048"});
  EXPECT_GT(plan["memory_mb"]["weights"], 4 * 2 * 256 * 3 * 7168.0 * 2048 / 64 / 0x1p20);
}

TEST(Planner, TrainingWarnsOfAStepThatWillNotFit) {
  const Scratch scratch;
  const auto warnings = [&](const Words& flags) {
    return log_of([&] { trainer::Inputs(tiny_job(scratch, flags), 1); });
  };
  EXPECT_EQ(warnings({}), "");
  EXPECT_THAT(warnings({"--training={global_batch_size: 16000000, local_batch_size: 16000000}"}),
              HasSubstr("will probably not fit"));
}

}  // namespace
}  // namespace switchyard::test
