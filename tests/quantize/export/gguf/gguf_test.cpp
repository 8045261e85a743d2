// What needs no other program. tests/compare/test_gguf.py has llama.cpp judge the files.
#include <ATen/CPUGeneratorImpl.h>

#include <cstring>

#include "base/hash.h"
#include "formats/gguf_blocks.h"
#include "models/family.h"
#include "quantize/export/format.h"
#include "quantize/export/gguf/gguf_tokenizer.h"
#include "tests/families.h"

namespace switchyard::test {
namespace {

using formats::QuantizedWeight;
using models::FileTensor;
using nlohmann::json;

Tensor floats_for(const FileTensor& tensor) {
  return at::randn(tensor.sizes, at::detail::createCPUGenerator(hash_bytes(tensor.name)));
}

// With codes and inner scales over their whole range.
QuantizedWeight codes_for(const FileTensor& tensor, const formats::Scheme& scheme) {
  const at::Generator generator = at::detail::createCPUGenerator(hash_bytes(tensor.name));
  const auto per = [&](int64_t width) {
    return std::vector{tensor.sizes[0], tensor.sizes[1] / width};
  };
  const auto halves = [&](int64_t width) { return at::randn(per(width), generator).to(at::kHalf); };
  const auto bytes = [&](int64_t width, int64_t bits) {
    return at::randint(1 << bits, per(width), generator, at::kByte);
  };
  const Tensor codes = bytes(1, scheme.weights.bits);
  switch (scheme.weights.grid) {
    case formats::Grid::kQ41:
      return {scheme, codes, halves(32), halves(32)};
    case formats::Grid::kQ4K:
      return {scheme, codes, bytes(32, 6), bytes(32, 6), halves(256), halves(256)};
    case formats::Grid::kQ6K:
      return {scheme, codes, bytes(16, 8).view(at::kChar), {}, halves(256)};
    default:
      return {scheme, codes, halves(32)};
  }
}

// A family's tiny model, with only such settings as llama.cpp has.
json runnable(const std::string& family) {
  json config = tiny_family(family);
  for (const char* key : {"mlp_only_layers", "clip_qkv", "use_sliding_window"}) config.erase(key);
  if (family == "mixtral") config.erase("sliding_window");
  if (family == "olmoe") config["num_key_value_heads"] = 4;
  if (family == "mistral") config["sliding_window"] = nullptr;
  if (family == "gemma3_text") config["sliding_window_pattern"] = 6;
  return config;
}

// What the quantiser hands to a format.
struct GgufCase {
  GgufCase(const std::string& name, const std::string& family, const json& changes = json::object())
      : format(quantize::find_format(name, "--")) {
    json config = runnable(family);
    config.update(changes);
    layout.config = models::parse_model_config(config);
    layout.shapes = models::build_model(layout.config);
    layout.tensors = models::file_tensors(*layout.shapes);
    layout.usual = format->own_scheme().value_or(formats::Scheme{});
    layout.schemes["lm_head.weight"] = layout.usual;
    tokenizer_files.use_byte_tokenizer(true);
    format->adapt(layout);
  }

  void check() const { format->check(layout, tokenizer_files); }

  quantize::Rounded rounded() const {
    return {layout, tokenizer_files, at::kFloat, floats_for, [this](const FileTensor& each) {
              return codes_for(each, layout.schemes.at(each.name));
            }};
  }

  std::string_view type(const std::string& layer) const {
    const auto found = layout.schemes.find(layer + ".weight");
    return found == layout.schemes.end() ? "float" : formats::gguf_type_of(found->second)->name;
  }

  void expect_round_trip() const {
    check();
    const Scratch scratch;
    const quantize::Rounded model = rounded();
    EXPECT_EQ(format->write(model, scratch / ""), "model.gguf");
    const quantize::WeightReader read = format->read_back(layout, scratch / "");
    for (const FileTensor& tensor : layout.tensors) {
      const Tensor expected = layout.schemes.contains(tensor.name)
                                  ? model.quantized(tensor).dequantize()
                                  : format->as_read_back(model, tensor, model.floats(tensor));
      EXPECT_TRUE(read(tensor).equal(expected.to(at::kFloat))) << tensor.name;
    }
  }

  std::unique_ptr<quantize::Format> format;
  quantize::Layout layout;
  models::TokenizerFiles tokenizer_files;
};

TEST(Gguf, Q40HoldsTheScaleAndThenBothHalvesOfABlock) {
  const Tensor codes = at::cat({at::arange(16), at::full(16, 9)}).to(at::kByte).unsqueeze(0);
  const Tensor packed = formats::pack_gguf(
      {*formats::find_scheme("gguf:q4_0"), codes, at::full({1, 1}, -2, at::kHalf)});
  EXPECT_TRUE(
      packed[0].equal(at::cat({at::tensor({0x00, 0xC0}), at::arange(16) + 0x90}).to(at::kByte)));
}

TEST(Gguf, EveryTypeIsReadBackExactly) {
  for (const char* name : {"gguf:f16", "gguf:q8_0", "gguf:q4_0", "gguf:q4_1", "gguf:q4_k",
                           "gguf:q6_k", "GGUF:Q4_K_M"}) {
    SCOPED_TRACE(name);
    GgufCase(name, "llama", {{"hidden_size", 512}, {"num_hidden_layers", 1}}).expect_round_trip();
  }
}

TEST(Gguf, EveryFamilyIsReadBackExactly) {
  for (const std::string& family : kFamilies) {
    SCOPED_TRACE(family);
    GgufCase("gguf:q4_0", family).expect_round_trip();
  }
  GgufCase("gguf:q4_0", "deepseek_v3", {{"rope_interleave", false}}).expect_round_trip();
  GgufCase("gguf:q4_0", "gpt_oss", {{"tie_word_embeddings", true}}).expect_round_trip();
}

TEST(Gguf, AnUnknownMixIsRefusedWithTheKnownOnes) {
  EXPECT_THAT(rejection([] { quantize::find_format("gguf:q5_k", "--"); }),
              AllOf(HasSubstr("--format gguf:q5_k"), HasSubstr("gguf:q4_k_m")));
}

TEST(Gguf, TheMediumMixFavoursSomeLayersAndFallsBackByWidth) {
  const GgufCase dense("gguf:q4_k_m", "llama",
                       {{"hidden_size", 256}, {"intermediate_size", 96}, {"num_hidden_layers", 8}});
  std::vector<std::string_view> values(8);
  for (int i = 0; i < 8; ++i)
    values[i] = dense.type(fmt::format("model.layers.{}.self_attn.v_proj", i));
  EXPECT_THAT(values, ElementsAre("Q6_K", "Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_K", "Q6_K", "Q6_K"));
  EXPECT_EQ(dense.type("model.layers.0.mlp.down_proj"), "Q8_0");
  EXPECT_EQ(dense.type("model.layers.1.mlp.down_proj"), "Q4_1");
  EXPECT_EQ(dense.type("model.embed_tokens"), "Q4_K");
  EXPECT_EQ(dense.type("lm_head"), "Q6_K");

  const GgufCase tied("gguf:q4_0", "granitemoe", {{"hidden_size", 256}, {"intermediate_size", 48}});
  EXPECT_EQ(tied.type("model.embed_tokens"), "Q6_K");
  EXPECT_EQ(tied.type("model.layers.0.self_attn.k_proj"), "Q8_0");
  EXPECT_EQ(tied.type("model.layers.0.mlp.experts.7.down_proj"), "float");
  EXPECT_TRUE(GgufCase("gguf:f16", "llama").layout.schemes.empty());
}

TEST(Gguf, RefusesSettingsThatLlamaCppWouldIgnore) {
  const auto scaling = [](const char* type, json rest) {
    rest.update({{"rope_type", type}, {"factor", 4}});
    return json{{"rope_scaling", rest}};
  };
  const std::tuple<const char*, json, const char*> cases[] = {
      {"qwen3_moe", {{"norm_topk_prob", false}}, "norm_topk_prob"},
      {"qwen3_moe", {{"mlp_only_layers", {1}}}, "mlp_only_layers"},
      {"qwen3", {{"attention_bias", true}}, "attention_bias"},
      {"qwen3", {{"use_sliding_window", true}}, "sliding_window"},
      {"qwen3", scaling("llama3", json::object()), "llama3"},
      {"llama", scaling("yarn", {{"beta_fast", 16}}), "beta_fast"},
      {"mixtral", {{"sliding_window", 5}}, "sliding_window"},
      {"mixtral", {{"num_local_experts", 1025}}, "1024 experts"},
      {"olmoe", {{"clip_qkv", 1.5}}, "clip_qkv"},
      {"olmoe", {{"num_key_value_heads", 2}}, "num_key_value_heads"},
      {"olmoe", {{"norm_topk_prob", true}}, "norm_topk_prob"},
      {"gpt_oss", {{"layer_types", {"full_attention", "sliding_attention"}}}, "layer_types"},
      {"gpt_oss", {{"attention_bias", false}}, "attention_bias"},
      {"deepseek_v2", {{"topk_method", "group_limited_greedy"}, {"n_group", 2}}, "topk_method"},
      {"qwen3_next", {{"linear_value_head_dim", 64}}, "linear_value_head_dim"},
      {"qwen3_5_text", {{"layer_types", {"full_attention", "linear_attention"}}}, "layer_types"},
      {"gemma3_text", {{"query_pre_attn_scalar", 9}}, "query_pre_attn_scalar"},
      {"deepseek_v3", scaling("yarn", json::object()), "mscale_all_dim"},
      {"deepseek_v3", scaling("linear", json::object()), "linear"},
      {"deepseek_v3", {{"num_hidden_layers", 27}}, "q_lora_rank"}};
  for (const auto& each : cases) {
    EXPECT_THAT(
        rejection([&] { GgufCase("gguf:f16", std::get<0>(each), std::get<1>(each)).check(); }),
        AllOf(HasSubstr("--format gguf:f16"), HasSubstr(std::get<2>(each))));
  }
  GgufCase custom("gguf:f16", "mixtral");
  custom.layout.config.custom_router = "hashed";
  EXPECT_THAT(rejection([&] { custom.check(); }), HasSubstr("router = hashed"));
  custom.layout.config.family = "mine";
  EXPECT_THAT(rejection([&] { custom.check(); }), HasSubstr("model_type mine"));
}

TEST(Gguf, RefusesAPartThatTheFamilysGraphDoesNotClaim) {
  using models::ModelConfig;
  const std::pair<std::function<void(ModelConfig&)>, const char*> cases[] = {
      {[](ModelConfig& config) {
         config.activation = [](const Tensor& gate, const Tensor& up) { return gate * up; };
       },
       "SwiGLU"},
      {[](ModelConfig& config) { config.make_norm = models::make_norm; }, "RMS norm"},
      {[](ModelConfig& config) {
         config.layers[1].make_mlp = [](const auto&...) { return nullptr; };
       },
       "gated MLP"},
      {[](ModelConfig& config) { config.transforms.emplace_back([](models::LanguageModel&) {}); },
       "transforms"},
      {[](ModelConfig& config) { config.router.is_sigmoid = true; }, "softmax"},
      {[](ModelConfig& config) { config.residual_scale = 0.5; }, "multipliers"},
      {[](ModelConfig& config) { config.attention.clip = 8; }, "clip_qkv"}};
  for (const auto& [change, refusal] : cases) {
    GgufCase model("gguf:f16", "mixtral");
    change(model.layout.config);
    EXPECT_THAT(rejection([&] { model.check(); }),
                AllOf(HasSubstr("llama.cpp runs mixtral only"), HasSubstr(refusal)));
  }
  GgufCase latent("gguf:f16", "deepseek_v3");
  latent.layout.config.family = "mixtral";
  EXPECT_THAT(rejection([&] { latent.check(); }), HasSubstr("grouped-query attention"));
}

TEST(Gguf, AFamilyMayRenameReshapeAndConvertItsTensors) {
  static const char* const shifted = [] {
    const auto describe_shifted = [](const models::ModelConfig& config) {
      models::GgufSpec spec = models::family_named("llama").gguf(config);
      spec.tensors = {
          {"input_layernorm",
           {{.role = "shifted",
             .has_suffix = false,
             .to_file = [](const Tensor& x) { return x + 1; },
             .from_file = [](const Tensor& x) { return x - 1; }}}},
          {"mlp.up_proj", {{.role = "cube", .sizes = {2, 32, 32}, .is_float32 = true}}}};
      return spec;
    };
    models::add_family({.model_types = {"shifted_llama"},
                        .read = models::family_named("llama").read,
                        .gguf = describe_shifted});
    return "shifted_llama";
  }();
  const GgufCase model("gguf:q8_0", "llama", {{"model_type", shifted}, {"mlp_bias", false}});
  const Scratch scratch;
  const quantize::Rounded rounded = model.rounded();
  const MappedFile file(scratch / model.format->write(rounded, scratch / "").string());
  std::map<std::string, Tensor> stored;
  for (const formats::GgufEntry& entry : formats::parse_gguf(file.bytes(), "model.gguf")) {
    if (entry.type != formats::kGgufF32) continue;
    stored[entry.name] = at::empty(entry.sizes);
    std::memcpy(stored[entry.name].data_ptr(), file.bytes().data() + entry.offset, entry.bytes());
  }
  const FileTensor norm = *std::ranges::find(
      model.layout.tensors, "model.layers.1.input_layernorm.weight", &FileTensor::name);
  const FileTensor up = *std::ranges::find(model.layout.tensors,
                                           "model.layers.1.mlp.up_proj.weight", &FileTensor::name);
  EXPECT_TRUE(stored.at("blk.1.shifted").equal(floats_for(norm) + 1));
  EXPECT_TRUE(stored.at("blk.1.cube.weight").equal(floats_for(up).view({2, 32, 32})));
  const quantize::WeightReader read = model.format->read_back(model.layout, scratch / "");
  for (const FileTensor& tensor : {norm, up})
    EXPECT_TRUE(
        read(tensor).equal(model.format->as_read_back(rounded, tensor, floats_for(tensor))));
}

TEST(Gguf, RefusesSchemesThatItCannotHold) {
  const auto with = [](const std::string& layer, const char* scheme) {
    GgufCase model("gguf:q4_0", "deepseek_v3");
    model.layout.schemes["model.layers.1." + layer + ".weight"] = *formats::find_scheme(scheme);
    return rejection([&] { model.check(); });
  };
  EXPECT_THAT(with("self_attn.o_proj", "W2A16G32"), HasSubstr("o_proj.weight as W2A16G32"));
  EXPECT_THAT(with("self_attn.o_proj", "W4A8G32"), HasSubstr("as W4A8G32"));
  EXPECT_THAT(with("self_attn.o_proj", "GGUF:Q6_K"), HasSubstr("256 does not divide its 32"));
  EXPECT_THAT(with("mlp.experts.3.up_proj", "GGUF:Q8_0"), HasSubstr("experts.3.up_proj"));
  EXPECT_THAT(with("self_attn.kv_b_proj", "GGUF:Q8_0"), HasSubstr("--ignore_layers"));
}

TEST(Gguf, RefusesFloatsThatOverflow) {
  const GgufCase model("gguf:f16", "llama");
  quantize::Rounded large = model.rounded();
  large.floats = [](const FileTensor& tensor) { return at::full(tensor.sizes, 1e5); };
  EXPECT_THAT(rejection([&] { model.format->write(large, Scratch() / ""); }), HasSubstr("F16"));
}

TEST(Gguf, ADamagedFileIsRefusedOrStillHoldsItsTensors) {
  const std::vector<formats::GgufEntry> entries{{"a", formats::kGgufQ40, {3, 32}},
                                                {"b", formats::kGgufF32, {8}}};
  const std::string header = formats::gguf_header(
      {{"texts", std::vector<std::string>{"x", "yz"}}, {"numbers", std::vector{1.F}}, {"on", true}},
      entries);
  const std::string file = header + std::string(64 + 32, '\0');
  EXPECT_EQ(formats::parse_gguf(file, "f")[1].offset, header.size() + 64);
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(rejection([&] { formats::parse_gguf(file.substr(0, size), "f"); }),
                HasSubstr("f is not a GGUF file"));
  }
  for (size_t at = 0; at < header.size(); ++at) {
    std::string damaged = file;
    damaged[at] = '\x7F';
    rejection([&] {
      for (const formats::GgufEntry& entry : formats::parse_gguf(damaged, "f"))
        EXPECT_LE(entry.offset + entry.bytes(), file.size());
    });
  }
}

// The byte tokeniser with the tokens "ab" and "abc", split as GPT-2 splits, and then patched.
quantize::gguf::DescribedTokenizer describe(const char* patch) {
  json file = json::parse(data::byte_tokenizer_json(false));
  file.merge_patch(json::parse(R"({"pre_tokenizer": {"use_regex": true},
    "model": {"vocab": {"ab": 256, "abc": 257}, "merges": ["a b"]}})"));
  file.merge_patch(json::parse(patch));
  const Scratch scratch;
  models::TokenizerFiles tokenizer_files;
  tokenizer_files.use_tokenizer(scratch.write("mine.json", file.dump()));
  tokenizer_files.use_chat_template({{"user", "U {content}"}, {"assistant", "A {content}."}});
  return quantize::gguf::describe_tokenizer(tokenizer_files,
                                            models::parse_model_config(runnable("llama")));
}

TEST(Gguf, DescribesATokeniserThatHasNoEndToken) {
  const auto [metadata, warnings] = describe("{}");
  const std::map<std::string, formats::GgufValue> values(metadata.begin(), metadata.end());
  const auto& tokens = std::get<std::vector<std::string>>(values.at("tokenizer.ggml.tokens"));
  EXPECT_EQ(std::get<std::string>(values.at("tokenizer.ggml.pre")), "gpt-2");
  EXPECT_EQ(std::get<uint32_t>(values.at("tokenizer.ggml.eos_token_id")), 0xFFU);
  EXPECT_EQ(tokens.at(257), "abc");
  EXPECT_EQ(tokens.back(), "[PAD299]");
  EXPECT_THAT(std::get<std::string>(values.at("tokenizer.chat_template")), HasSubstr("messages"));
  EXPECT_TRUE(warnings.empty());
  EXPECT_THAT(describe(R"({"normalizer": {"type": "NFC"}})").warnings,
              ElementsAre(HasSubstr("NFC")));
}

TEST(Gguf, RefusesATokeniserThatLlamaCppWouldSplitDifferently) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"normalizer": {"type": "NFKC"}})", "NFKC"},
      {R"({"pre_tokenizer": {"use_regex": false}})", "patterns []"},
      {R"({"pre_tokenizer": {"add_prefix_space": true}})", "add_prefix_space"},
      {R"({"pre_tokenizer": null})", "byte_fallback"},
      {R"({"model": {"ignore_merges": true}})", "\"abc\""},
      {R"({"added_tokens": [{"id": 258, "content": "<mask>", "lstrip": true}]})", "lstrip"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
           "model": {"byte_fallback": true}})",
       "Metaspace"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": false},
           "model": {"byte_fallback": true}})",
       "<0x00>"}};
  for (const auto& each : cases)
    EXPECT_THAT(rejection([&] { describe(each.first); }), HasSubstr(each.second));
}

}  // namespace
}  // namespace switchyard::test
