#include "base/files.h"
#include "models/attention.h"
#include "models/family.h"
#include "models/language_model.h"
#include "tests/families.h"

namespace switchyard::test {
namespace {

using nlohmann::json;

models::ModelConfig parse(const json& base, const json& changes = json::object()) {
  return models::parse_model_config(models::merge_model_config(base, changes));
}

TEST(ModelConfig, ReadsEverySpellingOfTheNumberOfExperts) {
  for (const char* family :
       {"qwen3_moe", "deepseek_v3", "mixtral", "olmoe", "granitemoe", "gpt_oss"}) {
    for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"})
      EXPECT_EQ(parse(tiny_family(family), {{key, 6}}).num_experts, 6) << family << " " << key;
  }
  json both = tiny_config();
  both["num_local_experts"] = 4;
  EXPECT_THAT(rejection([&] { parse(both); }), HasSubstr("are one setting, but differ"));
}

TEST(ModelConfig, WhatAFamilySaysOfItsAttentionIsKeptOrRefused) {
  [[maybe_unused]] static const bool is_registered = [] {
    models::register_family("renamed_attention", [](models::ConfigReader& file) {
      models::ModelConfig config = models::family_named("llama").read(file);
      config.layers[1].mixer = {.kind = "second", .name = "attn"};
      return config;
    });
    models::register_family("unused_attention", [](models::ConfigReader& file) {
      models::ModelConfig config = models::family_named("deepseek_v3").read(file);
      // Jobs read every family's defaults, which must stay valid.
      if (file.has("unused")) config.make_attention = [](const auto&...) { return nullptr; };
      return config;
    });
    return true;
  }();
  const models::MixerSpec mixer = parse({{"model_type", "renamed_attention"}}).layers[1].mixer;
  EXPECT_EQ(mixer.name, "attn");
  EXPECT_EQ(mixer.kind, "second");
  EXPECT_TRUE(mixer.splits_context);
  EXPECT_THROW(parse({{"model_type", "unused_attention"}, {"unused", true}}),
               std::invalid_argument);
}

TEST(ModelConfig, EitherGenerationOfRopeKeysOverridesTheOther) {
  using enum models::RopeConfig::Scaling;
  json older = tiny_config();
  older["rope_theta"] = 700;
  older["rope_scaling"] = {{"type", "linear"}, {"factor", 2}};
  json newer = tiny_config();
  newer["rope_parameters"] = {{"rope_theta", 700.0}, {"rope_type", "linear"}, {"factor", 2}};
  for (const json& file : {older, newer, parse(newer).json}) {
    const auto rope = [&](const char* changes) {
      const models::RopeConfig got = parse(file, json::parse(changes)).rope;
      return std::tuple(got.theta, got.scaling, got.factor);
    };
    EXPECT_EQ(rope("{}"), std::tuple(700, kLinear, 2));
    EXPECT_EQ(rope(R"({"rope_theta": 9})"), std::tuple(9, kLinear, 2));
    EXPECT_EQ(rope(R"({"rope_parameters": {"rope_theta": 9}})"), std::tuple(9, kLinear, 2));
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      const auto with = [&](const char* value) {
        return rope(fmt::format(R"({{"{}": {}}})", key, value).c_str());
      };
      EXPECT_EQ(with("null"), std::tuple(700, kNone, 1));
      EXPECT_EQ(with(R"({"factor": 3})"), std::tuple(700, kLinear, 3));
      EXPECT_EQ(with(R"({"rope_type": "yarn", "factor": 4})"), std::tuple(700, kYarn, 4));
    }
  }
}

TEST(ModelConfig, WritesTheKeysWhoseDefaultsDifferBetweenLoaders) {
  const json deepseek = parse(tiny_family("deepseek_v3")).json;
  EXPECT_EQ(deepseek.at("scoring_func"), "sigmoid");
  EXPECT_EQ(deepseek.at("topk_method"), "noaux_tc");
  const json gpt_oss = parse(tiny_family("gpt_oss"), {{"experts_per_token", 4}}).json;
  EXPECT_EQ(gpt_oss.at("rope_scaling").at("beta_fast"), 32);
  EXPECT_EQ(gpt_oss.at("rope_scaling").at("beta_slow"), 1);
  EXPECT_EQ(gpt_oss.at("experts_per_token"), 2);
  EXPECT_TRUE(parse({{"model_type", "mixtral"}}).json.at("sliding_window").is_null());
}

TEST(ModelConfig, WhatLoadersReadFromDifferentKeysIsWrittenToBoth) {
  const json glm =
      parse(tiny_family("glm_moe_dsa"),
            {{"index_topk_pattern", nullptr}, {"indexer_types", {"full", "full", "shared"}}})
          .json;
  EXPECT_EQ(glm.at("index_topk_pattern"), "FFS");
  const json gemma = parse(tiny_family("gemma3_text"), {{"rope_theta", 5}}).json;
  EXPECT_THAT(rejection([&] {
                parse(gemma, {{"rope_parameters", {{"full_attention", {{"rope_theta", 6}}}}}});
              }),
              HasSubstr("one setting"));
}

TEST(ModelConfig, AWrapperLendsItsTokenIds) {
  const json wrapper = {{"model_type", "gemma3"},
                        {"eos_token_id", {1, 106}},
                        {"text_config", tiny_family("gemma3_text")}};
  EXPECT_EQ(parse(wrapper).end_tokens, std::vector<int64_t>({1, 106}));
}

TEST(ModelConfig, WhatItWritesReadsBackUnchanged) {
  for (const std::string& family : kFamilies) {
    json file = tiny_family(family);
    file["a_key_of_another_tool"] = {1, 2};
    const json written = parse(file).json;
    EXPECT_EQ(parse(written).json, written) << family;
    EXPECT_EQ(written["a_key_of_another_tool"], file["a_key_of_another_tool"]);
  }
}

TEST(ModelConfig, RefusesByNameWhatItCannotDo) {
  const json cases = json::parse(R"([
    ["qwen3_moe", "model_type", "gemma"], ["qwen3_moe", "vocab_size", 0],
    ["qwen3_moe", "hidden_size", "big"], ["qwen3_moe", "num_key_value_heads", 3],
    ["qwen3_moe", "head_dim", 15], ["qwen3_moe", "num_experts_per_tok", 9],
    ["qwen3_moe", "eos_token_id", [1, 300]], ["qwen3_moe", "mlp_only_layers", [2]],
    ["qwen3_moe", "hidden_act", "gelu"], ["qwen3_moe", "attention_dropout", 0.1],
    ["qwen3_moe", "rope_scaling", {"rope_type": "yarn"}],
    ["qwen3_moe", "rope_scaling", {"rope_type": "dynamic", "factor": 2}],
    ["qwen3_moe", "rope_scaling", {"rope_type": "linear", "factor": 2, "beta_fast": 1}],
    ["qwen3_moe", "rope_parameters", {"partial_rotary_factor": 0.5}],
    ["qwen3_moe", "partial_rotary_factor", 0.5], ["qwen3_moe", "router", "sinkhorn"],
    ["qwen3_moe", "architectures", ["Qwen3MoeForSequenceClassification"]],
    ["deepseek_v3", "n_group", 3], ["deepseek_v3", "n_group", 8], ["deepseek_v3", "topk_group", 3],
    ["deepseek_v3", "num_experts_per_tok", 5], ["deepseek_v3", "num_key_value_heads", 2],
    ["deepseek_v3", "scoring_func", "softmax"], ["deepseek_v3", "topk_method", "greedy"],
    ["deepseek_v3", "moe_layer_freq", 2], ["deepseek_v3", "qk_rope_head_dim", 7],
    ["mixtral", "router_jitter_noise", 0.01], ["mixtral", "attention_bias", true],
    ["mixtral", "sliding_window", 0], ["olmoe", "head_dim", 16], ["olmoe", "clip_qkv", -1],
    ["granitemoe", "logits_scaling", 0], ["gpt_oss", "swiglu_limit", 5],
    ["gpt_oss", "layer_types", ["full_attention"]],
    ["gpt_oss", "layer_types", ["full_attention", "chunked_attention"]],
    ["llama", "rope_interleaved", true], ["llama", "sliding_window", 8],
    ["llama", "pad_token_id", [1]], ["llama", "num_attention_heads", 6],
    ["llama", "is_causal", false], ["llama", "router", "sinkhorn"],
    ["mistral", "layer_types", ["full_attention", "sliding_attention"]],
    ["qwen2", "use_mrope", true], ["qwen3_next", "linear_num_value_heads", 3],
    ["qwen3_next", "linear_conv_kernel_dim", 9], ["qwen3_next", "partial_rotary_factor", 0.2],
    ["qwen3_next", "layer_types", ["linear_attention", "sliding_attention"]],
    ["qwen3_5_text", "attn_output_gate", false], ["qwen3_5_moe_text", "norm_topk_prob", false],
    ["deepseek_v2", "norm_topk_prob", true], ["deepseek_v2", "topk_method", "noaux_tc"],
    ["deepseek_v32", "q_lora_rank", null], ["deepseek_v32", "index_head_dim", 4],
    ["deepseek_v32", "indexer_rope_interleave", true],
    ["glm4_moe_lite", "mlp_layer_types", ["sparse", "dense"]],
    ["glm_moe_dsa", "indexer_types", ["shared", "full", "full"]],
    ["glm_moe_dsa", "index_topk_pattern", "FX"], ["minimax_m2", "qk_norm_type", "per_head"],
    ["minimax_m2", "partial_rotary_factor", 0.25], ["gemma3_text", "attn_logit_softcapping", 50],
    ["gemma4_text", "hidden_size_per_layer_input", 256], ["gemma4_text", "num_kv_shared_layers", 1],
    ["gemma4_text", "use_bidirectional_attention", "all"],
    ["gemma4_text", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}],
    ["gemma4_text", "per_layer_config", {"0": {"head_dim": 4}}]])");
  for (const json& each : cases) {
    const std::string key = each[1];
    EXPECT_THAT(rejection([&] { parse(tiny_family(each[0]), {{key, each[2]}}); }), HasSubstr(key))
        << each;
  }
}

TEST(ModelConfig, IsWrittenInTheTypesThatTransformersWants) {
  EXPECT_EQ(parse(tiny_config(), {{"mlp_only_layers", 0}}).json["mlp_only_layers"].dump(), "[0]");
  const json mixtral = parse(tiny_family("mixtral"), json::parse(R"({
    "router_jitter_noise": 0, "output_router_logits": null, "num_experts": null, "pad_token_id": -1,
    "rope_scaling": {"rope_type": "yarn", "factor": 4}})"))
                           .json;
  EXPECT_EQ(mixtral["router_jitter_noise"].dump(), "0.0");
  EXPECT_EQ(mixtral["output_router_logits"], false);
  EXPECT_FALSE(mixtral.contains("num_experts"));
  EXPECT_EQ(mixtral["max_position_embeddings"], 4 * 32);
}

TEST(ModelConfig, AJobMayNotSetTheKeysOfAnotherFamily) {
  const auto with = [](const char* family, const json& changes) {
    return rejection(
        [&] { models::require_own_keys(parse(tiny_family(family), changes), changes); });
  };
  EXPECT_THAT(with("mixtral", {{"moe_intermediate_size", 8}}),
              HasSubstr("no moe_intermediate_size; the nearest of its keys is intermediate_size"));
  EXPECT_THAT(with("llama", {{"num_experts", 4}}), HasSubstr("model.upcycle"));
  EXPECT_EQ(with("mixtral", {{"num_experts", 4}}), "(accepted)");
}

// The totals are those of the published weights; DeepSeek-V3's is without its extra layer for
// multi-token prediction, and without the expert biases.
TEST(ModelConfig, TheShippedShapesHaveThePublishedSizes) {
  const std::pair<const char*, int64_t> published[] = {{"qwen3_30b_a3b", 30'532'122'624},
                                                       {"qwen3_5_35b_a3b", 34'660'610'688},
                                                       {"deepseek_v3", 671'026'404'352},
                                                       {"mixtral_8x7b", 46'702'792'704},
                                                       {"olmoe_1b_7b", 6'919'161'856}};
  for (const auto& [name, parameters] : published) {
    const trainer::Job job = trainer::read_job(fmt::format("configs/{}.yaml", name), {});
    EXPECT_EQ(parse(job.model.config).num_parameters(), parameters) << name;
  }
}

}  // namespace
}  // namespace switchyard::test
