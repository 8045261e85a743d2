#include "quantize/model_defaults.h"

#include "quantize/scheme_assignment.h"
#include "tests/families.h"
#include "tests/quantize/flags.h"

namespace switchyard::test {
namespace {

using nlohmann::json;
using ::testing::IsEmpty;

// What some flags make of a model. No weight is allocated, so it may have a published width.
struct Fitted {
  Fitted(const std::string& family, int64_t width, const Words& flags = {},
         const json& changes = json::object())
      : plan(quantize::Settings(), 32, "--") {
    json file = tiny_family(family);
    for (const char* key : {"hidden_size", "intermediate_size", "moe_intermediate_size"})
      file[key] = width;
    file.update({{"head_dim", family == "olmoe" ? width / 4 : 64}, {"vocab_size", 320}});
    if (file.contains("kv_lora_rank")) {
      file.update({{"q_lora_rank", 128},
                   {"kv_lora_rank", 128},
                   {"qk_rope_head_dim", 32},
                   {"v_head_dim", 32}});
    }
    for (const char* key : {"shared_expert_intermediate_size", "global_head_dim", "index_topk"}) {
      if (file.contains(key)) file[key] = 128;
    }
    file.update(changes);
    const models::ModelConfig config = models::parse_model_config(file);
    const quantize::Settings settings = settings_of(flags);
    plan = quantize::fit_to_model({settings, 32, "--"}, settings, config, {});
    layout = quantize::choose_layout(plan, config, {});
  }

  std::string choice() const { return plan.scheme.name() + " " + plan.format.name(); }
  Words drawbacks() const { return quantize::make_format(plan.format, "--")->drawbacks(layout); }
  bool rounds(const std::string& layer) const {
    return layout.schemes.contains("model.layers." + layer + ".weight");
  }

  quantize::Plan plan;
  quantize::Layout layout;
};

TEST(ModelDefaults, EveryFamilyAtEveryWidthIsRoundedInAFormThatLoads) {
  for (const std::string& family : kFamilies) {
    for (const auto& [width, group] : {std::pair(96, 32), {576, 64}, {1024, 128}, {2880, 64}}) {
      const Fitted fitted(family, width);
      const char* format =
          family == "mixtral" || family == "minimax_m2" ? "llm_compressor" : "auto_round";
      EXPECT_EQ(fitted.choice(),
                family == "gpt_oss" ? "MXFP4A16 mxfp4" : fmt::format("W4A16G{} {}", group, format));
      EXPECT_THAT(fitted.drawbacks(), IsEmpty()) << family << width;
      for (const models::FileTensor& tensor : fitted.layout.tensors) {
        if (!tensor.expert || tensor.sizes.size() != 2) continue;
        EXPECT_TRUE(fitted.layout.schemes.contains(tensor.name)) << family << tensor.name;
      }
    }
  }
}

TEST(ModelDefaults, OnlyAGroupSizeThatWasNotGivenShrinks) {
  EXPECT_EQ(Fitted("llama", 576, {"--scheme=W8A16"}).choice(), "W8A16G64 auto_round");
  EXPECT_EQ(Fitted("llama", 576, {"--format=auto_awq"}).choice(), "W4A16G64 auto_awq");
  EXPECT_EQ(Fitted("llama", 576, {"--group_size=128", "--format=fake"}).choice(), "W4A16G128 fake");
  EXPECT_THAT(rejection([] { Fitted("llama", 576, {"--scheme=W4A16G128"}); }),
              HasSubstr("must divide its 576 inputs"));
  const Fitted mixed("llama", 576, {"--avg_bits=5", "--options=W4A16,W8A16G32"});
  EXPECT_EQ(mixed.plan.to_json()["options"], Json({"W4A16G64", "W8A16G32"}));
}

TEST(ModelDefaults, ASchemeGetsTheFormatThatLoadsIt) {
  const struct {
    const char* family;
    Words flags;
    const char* choice;
  } cases[] = {{"mixtral", {"--bits=8"}, "W8A16G128 llm_compressor"},
               {"llama", {"--asym"}, "W4A16G128 asym auto_round"},
               {"llama", {"--scheme=FP8_STATIC"}, "FP8_STATIC llm_compressor"},
               {"qwen3_moe", {"--scheme=FP8_STATIC"}, "FP8_DYNAMIC llm_compressor"},
               {"gpt_oss", {"--ignore_layers=lm_head,self_attn"}, "MXFP4A16 mxfp4"},
               {"gpt_oss", {"--scheme=MXFP4"}, "MXFP4A16 mxfp4"}};
  for (const auto& each : cases) {
    const Fitted fitted(each.family, 128, each.flags);
    EXPECT_EQ(fitted.choice(), each.choice);
    EXPECT_THAT(fitted.drawbacks(), IsEmpty()) << each.choice;
  }
}

TEST(ModelDefaults, WhatALoaderWillNotTakeIsSaidOrRefused) {
  const struct {
    const char* family;
    Words flags;
    const char* drawback;
  } cases[] = {{"qwen3_moe", {"--asym", "--bits=2"}, "vLLM will not load"},
               {"qwen3_moe", {"--scheme=NVFP4"}, "transformers will not load"},
               {"mixtral", {"--ignore_layers=experts", "--format=llm_compressor"}, "to be packed"},
               {"llama", {"--bits=3", "--format=auto_gptq"}, "at 4 or 8 bits"},
               {"llama", {"--group_size=16"}, "groups of 32, 64 or 128"},
               {"llama", {"--ignore_layers=k_proj", "--format=auto_round"}, "it fuses that"},
               {"mixtral", {"--format=auto_round"}, "SGLang will not load"},
               {"gpt_oss", {"--format=auto_round"}, "experts unfilled"},
               {"gpt_oss", {"--scheme=W4A16"}, "the experts stay float"}};
  for (const auto& each : cases) {
    EXPECT_THAT(Fitted(each.family, 128, each.flags).drawbacks(),
                ::testing::Contains(HasSubstr(each.drawback)));
  }
  for (const char* mix : {"--ignore_layers=k_proj", "--layer_config={down_proj: W8A16}",
                          "--layer_config={experts.3.: W8A16}"}) {
    EXPECT_THAT(rejection([&] { Fitted("olmoe", 256, {mix}); }),
                AllOf(HasSubstr("vLLM could not load"), HasSubstr("--format auto_round")));
  }
  EXPECT_THAT(rejection([] { Fitted("gpt_oss", 128, {"--format=auto_gptq"}); }),
              HasSubstr("--format mxfp4 can"));
  EXPECT_THAT(rejection([] { Fitted("granitemoe", 128, {"--scheme=FP8"}); }),
              HasSubstr("cannot load this family's experts"));
  EXPECT_THAT(rejection([] { Fitted("olmoe", 256, {"--format=mxfp4"}); }), HasSubstr("GPT-OSS's"));
}

TEST(ModelDefaults, AMatrixStaysFloatWithTheOneThatItIsFusedWith) {
  const Fitted fitted("deepseek_v3", 128, {}, {{"qk_rope_head_dim", 8}});
  EXPECT_FALSE(fitted.rounds("0.self_attn.kv_a_proj_with_mqa"));  // It has 136 outputs.
  EXPECT_FALSE(fitted.rounds("0.self_attn.q_a_proj"));
  EXPECT_TRUE(fitted.rounds("0.self_attn.o_proj"));
}

TEST(ModelDefaults, ABudgetCountsFloatLayersAndStoredZeros) {
  const auto reach = [](const Words& flags) {
    return rejection([&] {
      Fitted("llama", 128, Words{"--avg_bits=1", "--options=W2A16G32,W4A16G32"} + flags,
             {{"head_dim", 32}, {"num_key_value_heads", 4}});
    });
  };
  EXPECT_THAT(reach({"--format=llm_compressor"}), HasSubstr("2.5 to 4.5"));
  EXPECT_THAT(reach({"--format=auto_round"}), HasSubstr("2.562 to 4.625"));
  // One of seven matrices of equal size: (6 * 2.5 + 16) / 7.
  EXPECT_THAT(reach({"--format=fake", "--ignore_layers=o_proj"}), HasSubstr("4.429 to"));
}

}  // namespace
}  // namespace switchyard::test
