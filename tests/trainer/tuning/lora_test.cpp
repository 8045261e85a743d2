#include "formats/safetensors.h"
#include "models/adapters/peft_folder.h"
#include "models/loaded_model.h"
#include "tests/gpu/gpu_fixture.h"
#include "tests/parallel/training.h"
#include "tests/trainer/tuning/trained_base.h"
#include "trainer/checkpoint/export.h"

namespace switchyard::test {
namespace {

Words adapting(const std::string& base) {
  return {"--model.path", base, "--optimizer.lr=0.01", "--moe.load_balance_coeff=0", "--lora.r=4"};
}

Tensor logits_of(const fs::path& folder, const std::string& adapter = "") {
  const models::LoadedModel loaded(folder, "model", at::kCPU, at::kFloat,
                                   {.may_round = false, .adapter = adapter});
  const c10::InferenceMode inference;
  models::KvCache cache(loaded.model->config());
  const Tensor ids_BS = at::arange(9, at::kLong).unsqueeze(0);
  const Tensor prompt_BSD = loaded.model->extend(ids_BS, cache);
  return loaded.model->logits(
      at::cat({prompt_BSD, loaded.model->extend(ids_BS.slice(1, 8), cache)}, 1));
}

class Adapters : public Checkpoints {
 protected:
  std::string base = train_base(scratch, "base");
  Words lora = adapting(base);
};

TEST_F(Adapters, ACheckpointHoldsNoFrozenWeightAndResumesExactly) {
  for (const std::string dtype : {"float32", "bfloat16"}) {
    const Words flags = lora + Words{"--training.mixed_precision_param", dtype};
    ASSERT_THAT(run(flags + Words{"--training.steps=2"}, dtype), saves_a_model());
    ASSERT_THAT(run(flags, dtype), AllOf(HasSubstr("resuming"), saves_a_model()));
    ASSERT_THAT(run(flags, dtype + "-whole"), saves_a_model());
    expect_the_same_run(scratch / dtype, scratch / (dtype + "-whole"));
    const auto saved =
        formats::read_safetensors(scratch / dtype / "checkpoint/step-6/rank-00000.safetensors");
    EXPECT_THAT(saved, AllOf(Not(testing::IsEmpty()), Each(testing::Key(HasSubstr(".lora.")))));
  }
}

TEST_F(Adapters, FrozenWeightsHaveNoMasterAndNoGradient) {
  Training training(Training::kOnAllRanks,
                    lora + Words{"--training.mixed_precision_param=bfloat16"});
  training.trainer.step();
  training.trainer.step();
  expect_one_trace_per_region(training.trainer);
  for (const nn::Piece& piece : training.trainer.pieces()) {
    const auto& [name, slot] = piece.parameter;
    const bool is_adapter = name.find(".lora.") != std::string::npos;
    EXPECT_EQ(piece.gradients.defined(), is_adapter) << name;
    EXPECT_EQ(piece.values.dtype() == at::kFloat, is_adapter || slot->is_always_float32()) << name;
  }
}

TEST_F(Adapters, ExportMergesIntoTheSameBaseWhereverItIs) {
  ASSERT_THAT(run(lora + Words{"--lora.modules_to_save=[gate, lm_head]"}), saves_a_model());
  const Tensor want = logits_of(scratch / "out/model");
  EXPECT_TRUE(close(logits_of(base, scratch / "out/adapter"), want, 1e-5));
  EXPECT_FALSE(close(logits_of(base), want, 1e-2));

  fs::rename(base, scratch / "moved");
  const auto export_over = [&](const std::string& given) {
    trainer::export_checkpoint(scratch / "out",
                               {.output_dir = scratch / "exported", .base = given});
  };
  EXPECT_THAT(rejection([&] { export_over(""); }), HasSubstr("--base"));
  const std::string other = train_base(scratch, "other", {"--debug.seed=1"});
  EXPECT_THAT(rejection([&] { export_over(other); }), HasSubstr("an adapter of other weights"));
  export_over(scratch / "moved");
  EXPECT_TRUE(bytes_of(scratch / "exported/model.safetensors") ==
              bytes_of(scratch / "out/model/model.safetensors"));
}

TEST_F(Adapters, AnAdapterRunsOverAPackedBaseAndItsMergedModelIsQuantized) {
  const Words rounding{"--quantize={enable: true, recipe: rtn, scheme: W8A16, group_size: 32}",
                       "--quantize.disable_torch_compile"};
  ASSERT_THAT(run(lora + rounding), Not(HasSubstr("status")));
  const std::string packed = scratch / "out/quantized";
  EXPECT_TRUE(close(logits_of(packed), logits_of(scratch / "out/model"), 0.05));
  ASSERT_THAT(run(lora + Words{"--model.path", packed}, "again"), saves_a_model());
  const Tensor want = logits_of(scratch / "again/model");
  EXPECT_TRUE(close(logits_of(packed, scratch / "again/adapter"), want, 1e-5));
  trainer::export_checkpoint(scratch / "again", {scratch / "exported"});
  EXPECT_TRUE(close(logits_of(scratch / "exported"), want, 0));
}

TEST_F(Adapters, NewTokensAreLearned) {
  ASSERT_THAT(run(lora + Words{"--model.config.vocab_size=304"}),
              AllOf(HasSubstr("modules_to_save gains embed_tokens"), saves_a_model()));
  const Tensor want = logits_of(scratch / "out/model");
  EXPECT_EQ(want.size(2), 304);
  EXPECT_TRUE(close(logits_of(base, scratch / "out/adapter"), want, 1e-5));
  trainer::export_checkpoint(scratch / "out", {scratch / "exported"});
  EXPECT_TRUE(close(logits_of(scratch / "exported"), want, 0));
}

TEST_F(Adapters, ARunNeverGoesOnOverOtherWeightsOrLosesAnAdapter) {
  scratch.write("taken/adapter/adapter_model.safetensors", "theirs");
  EXPECT_THAT(run(lora, "taken"), refused("holds an adapter already"));
  ASSERT_THAT(run(lora + Words{"--training.steps=4"}), saves_a_model());
  const Words any{"--checkpoint.allow_changes=[model, lora]"};
  const std::string other = train_base(scratch, "other", {"--debug.seed=1"});
  EXPECT_THAT(run(lora + any + Words{"--model.path", other}), refused("adapter of another base"));
  EXPECT_THAT(run(lora + any + Words{"--lora.r=0"}), refused("lora.r cannot go to 0"));
  EXPECT_THAT(run(lora + Words{"--lora.alpha=8"}), refused("lora.alpha was"));
  const std::string before = bytes_of(scratch / "out/adapter/adapter_model.safetensors");
  ASSERT_THAT(run(lora + Words{"--training.steps=3", "--checkpoint.load_step=2"}), saves_a_model());
  EXPECT_TRUE(bytes_of(scratch / "out/rolled-back-to-2/adapter/adapter_model.safetensors") ==
              before);
}

TEST_F(Adapters, ARemovedResultIsMadeAgainButOnlyByTheSameJob) {
  ASSERT_THAT(run(lora), saves_a_model());
  const fs::path weights = scratch / "out/adapter" / models::kPeftWeights;
  const std::string before = bytes_of(weights);
  fs::remove_all(scratch / "out/adapter");
  ASSERT_THAT(run(lora), saves_a_model());
  EXPECT_TRUE(bytes_of(weights) == before);
  for (const char* name : {"out/model", "out/checkpoint"}) fs::remove_all(scratch / name);
  for (const char* flag : {"--lora.r=8", "--lora.r=0", "--training.steps=2"})
    EXPECT_THAT(run(lora + Words{flag}), refused("holds an adapter already")) << flag;
  EXPECT_THAT(run(lora), AllOf(Not(HasSubstr("has no place")), saves_a_model()));
}

TEST_F(Adapters, AChangeToTheBasesConfigDrawsAWarning) {
  EXPECT_THAT(run(lora + Words{"--model.config.num_experts_per_tok=1"}),
              HasSubstr("adapter/ has no place for model.config.num_experts_per_tok"));
}

TEST_F(Adapters, MistakesAreNamedBeforeAnyStep) {
  const std::pair<const char*, const char*> of_the_job[] = {
      {"--lora={r: 0, alpha: 16}", "lora.r is 0"},
      {"--model.init=random", "needs model.path"},
      {"--optimizer.freeze=experts", "optimizer.freeze cannot go with lora.r"},
      {"--moe.load_balance_coeff=0.1", "moe.load_balance_coeff cannot go"},
      {"--mtp.loss_coeff=0.1", "mtp.loss_coeff cannot go"}};
  for (const auto& [flag, message] : of_the_job)
    EXPECT_THAT(rejection([&] { job(lora + Words{flag}); }), HasSubstr(message));

  ASSERT_THAT(run(lora, "first"), saves_a_model());
  const std::string path = "--lora.path=" + (scratch / "first/adapter").string();
  const std::pair<Words, const char*> of_the_model[] = {
      {{"--lora.target_modules=[q_proj, proj]"}, "'proj' matches no layer"},
      {{"--lora.target_modules=gate"}, "'gate' matches no layer"},
      {{"--lora.target_modules=down_proj"}, "all three matrices"},
      {{"--lora.target_modules=[]"}, "is empty"},
      {{"--lora.modules_to_save=experts"}, "'experts' matches no module"},
      {{path, "--lora.r=8"}, "has rank 4"},
      {{path, "--lora.target_modules=self_attn"}, "lora.target_modules must have that too"},
      {{path, "--model.config.hidden_size=64"}, "an adapter of another model"},
      {{"--lora.path", scratch / "first"}, "a run's is in its adapter/"}};
  for (const auto& [flags, message] : of_the_model)
    EXPECT_THAT(run(lora + flags), refused(message));

  const fs::path config = scratch / "first/adapter" / models::kPeftConfig;
  const nlohmann::json plain = read_json_object(config);
  for (const char* patch :
       {R"({"use_dora": true})", R"({"bias": "all"})", R"({"init_lora_weights": "pissa"})",
        R"({"alpha_pattern": {"q_proj": 2}})", R"({"peft_type": "IA3"})", R"({"r": "4"})"}) {
    nlohmann::json changed = plain;
    const auto change = nlohmann::json::parse(patch);
    changed.merge_patch(change);
    write_file(config, changed.dump());
    EXPECT_THAT(run(lora + Words{path}), refused(" " + change.begin().key())) << patch;
  }
}

using GpuAdapters = OnGpu;

TEST_P(GpuAdapters, StepsMatchTheCpuAtAnyRank) {
  const Scratch scratch;
  const Words lora = adapting(train_base(scratch, "base"));
  for (const char* rank : {"--lora.r=3", "--lora.r=8"}) {
    const Words flags = lora + Words{rank, "--training.mixed_precision_param=bfloat16"};
    Training cpu(Training::kAlone, flags);
    Training here(Training::kOnAllRanks, flags, gpu());
    for (int step = 0; step < 3; ++step)
      EXPECT_NEAR(here.trainer.step().loss / cpu.trainer.step().loss, 1, 5e-3);
    expect_one_trace_per_region(here.trainer);
  }
}

RUN_ON_GPUS(GpuAdapters);

}  // namespace
}  // namespace switchyard::test
