// A family and a router from outside models/: examples/own_model.cpp.
#include "formats/safetensors.h"
#include "models/loaded_model.h"
#include "tests/launch/jobs.h"
#include "tests/parallel/training.h"
#include "tests/trainer/runs.h"

namespace switchyard::test {
namespace {

std::pair<int, std::string> run(const Words& command) {
  Job job;
  job.start(command);
  const int status = job.wait().at(0);
  return {status, job.output()};
}

TEST(OwnModel, TrainsResumesOnAnotherLayoutAndIsExportedUnderItsOwnName) {
  const Scratch scratch;
  const std::string example = fs::path(program()).replace_filename("own_model");
  const Words train{
      "train", write_tiny_job(scratch), "--lr_scheduler.total_steps=4",
      "--model.config={model_type: geglu_moe, moe_intermediate_size: 32, router: centred, "
      "logit_penalty: 0.5, norm_topk_prob: null}"};
  const Words on_two{example, "launch", "--nproc-per-node=2"};
  const fs::path whole = scratch / "whole";
  for (const Words& command :
       {Words{example} + train + Words{"--job.dump_folder", whole, "--compile.enable=false"},
        on_two + train +
            layout("tensor=2 expert=2 --training.steps=2 --activation_checkpoint.mode=full"),
        on_two + train + layout("pipeline=2 microbatch=4 --compile.enable=false")}) {
    const auto [status, output] = run(command);
    ASSERT_EQ(status, 0) << output;
  }
  expect_a_close_run(scratch / "out", whole);

  // The state is the running mean of the logged measure.
  const Tensor centre = at::zeros({8});
  for (const nlohmann::json& row : read_json_lines(whole / "metrics.jsonl")) {
    centre.lerp_(at::tensor(row["routing"][1]["measures"]["logit"].get<std::vector<float>>()), 0.1);
    EXPECT_GT(row["router_loss"], 0.01);
  }
  const fs::path model = scratch / "out/model";
  EXPECT_TRUE(close(
      formats::read_safetensors(model / "model.safetensors").at("model.layers.1.mlp.gate.centre"),
      centre, 1e-4));
  const nlohmann::json config = read_json_object(model / "config.json");
  EXPECT_EQ(config["model_type"], "switchyard");
  EXPECT_EQ(config["architectures"].dump(), R"(["SwitchyardForCausalLM"])");

  const Words eval{"eval", "--model", model, "--dataset", scratch / "valid.npy", "--seqlen=16"};
  EXPECT_EQ(run(Words{example} + eval).first, 0);
  EXPECT_THAT(rejection([&] { models::LoadedModel(model, "--model"); }), HasSubstr("geglu_moe"));
}

TEST(OwnModel, ARouterReplacesThatOfATrainedModelAndKeepsItsWeight) {
  const Scratch scratch;
  const Words train{"train", write_tiny_job(scratch), "--compile.enable=false",
                    "--training.steps=1"};
  ASSERT_EQ(run(Words{program()} + train).first, 0);
  const auto [status, output] =
      run(Words{fs::path(program()).replace_filename("own_model")} + train +
          Words{"--model.path", scratch / "out/model", "--model.config.router=centred",
                "--optimizer.lr=0", "--job.dump_folder", scratch / "new"});
  ASSERT_EQ(status, 0) << output;
  auto after = formats::read_safetensors(scratch / "new/model/model.safetensors");
  for (const auto& [name, before] :
       formats::read_safetensors(scratch / "out/model/model.safetensors"))
    EXPECT_TRUE(after.extract(name).mapped().equal(before)) << name;
  EXPECT_EQ(after.size(), 2);  // Each layer's centre.
}

}  // namespace
}  // namespace switchyard::test
