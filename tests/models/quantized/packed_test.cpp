#include <fstream>

#include "base/storage/mappings.h"
#include "kernels/allocator.h"
#include "kernels/matmul.h"
#include "models/loaded_model.h"
#include "models/quantized/input_rounding.h"
#include "models/quantized/packed_weight.h"
#include "quantize/export/format.h"
#include "tests/families.h"

namespace switchyard::test {
namespace {

using formats::QuantizedWeight;
using formats::Scheme;
using models::FileTensor;
using models::LanguageModel;
using models::LoadedModel;
using models::PackedWeight;
using nlohmann::json;
using enum formats::Grid;

Scheme scheme_named(std::string_view name) { return formats::find_scheme(name).value(); }

QuantizedWeight random_weight(const Scheme& scheme, at::IntArrayRef sizes) {
  const formats::Encoding& encoding = scheme.weights;
  const std::vector<int64_t> groups{(sizes[0] - 1) / encoding.height(sizes[0]) + 1,
                                    (sizes[1] - 1) / encoding.width(sizes[1]) + 1};
  if (encoding.grid == kFp8) {
    return {.scheme = scheme,
            .codes = formats::encode_floats(at::randn(sizes), 8),
            .scales = at::rand(groups) / 8,
            .input_range = scheme.has_input_scale() ? 1 + at::rand({1, 1}) : Tensor()};
  }
  const int64_t levels = 1 << encoding.bits;
  return {scheme, at::randint(levels, sizes, at::kByte),
          (at::randn(groups) / (3 * levels)).to(at::kHalf),
          encoding.grid == kAsymmetric ? at::randint(levels, groups, at::kByte) : Tensor()};
}

TEST(PackedWeight, ExpertsMayDifferOrBeFloatsOrGetNoRows) {
  const Scheme schemes[] = {{{kSymmetric, 2, 16}},
                            {{kAsymmetric, 3, 32}},
                            {{kSymmetric, 4, formats::kWholeRow}},
                            {{kAsymmetric, 8, formats::kWholeTensor}},
                            {{kSymmetric, 4, 20, 8}}};
  Tensors floats{at::randn({37, 50})};
  std::vector<PackedWeight::Matrix> matrices{floats[0]};
  for (const Scheme& scheme : schemes) {
    const QuantizedWeight weight = random_weight(scheme, {37, 50});
    floats.push_back(weight.dequantize());
    matrices.emplace_back(models::pack(weight, at::kCPU));
  }
  const PackedWeight packed(matrices);
  const Tensor w_EKN = at::stack(floats).mT();
  const Tensor x = at::randn({40, 50});
  using Counts = std::vector<int64_t>;
  for (const Counts& counts :
       {Counts{3, 1, 20, 2, 9, 5}, {0, 12, 0, 0, 1, 0}, {0, 0, 0, 0, 0, 0}}) {
    const Tensor offsets = at::tensor(counts).cumsum(0).to(at::kInt);
    EXPECT_TRUE(packed.multiply({x, {}, offsets}).equal(kernels::grouped_mm(x, w_EKN, offsets)));
  }
  EXPECT_THAT(packed.multiply({x.slice(0, 0, 0), {}, at::zeros({6}, at::kInt)}).sizes(),
              ElementsAre(0, 37));
  for (const Counts& ends : {Counts{2, 1, 3, 4, 5, 6}, {1, 2, 3, 4, 5, 41}, {1, 2}})
    EXPECT_THROW(packed.multiply({x, {}, at::tensor(ends).to(at::kInt)}), c10::Error);
}

class PackedModel : public ::testing::Test {
 protected:
  using Choice = std::function<std::optional<Scheme>(const std::string& name)>;

  // Random weights. `choose` is asked about each projection.
  void write(const json& config, const std::string& format, const Scheme& usual,
             const Choice& choose) {
    quantize::Layout layout{.config = models::parse_model_config(config), .usual = usual};
    layout.shapes = models::build_model(layout.config);
    layout.tensors = models::file_tensors(*layout.shapes);
    rounded.clear();
    for (const FileTensor& tensor : layout.tensors) {
      if (!tensor.name.ends_with("_proj.weight") && tensor.name != "lm_head.weight") continue;
      if (const std::optional<Scheme> scheme = choose(tensor.name)) {
        layout.schemes[tensor.name] = *scheme;
        rounded[tensor.name] = random_weight(*scheme, tensor.sizes);
      }
    }
    const auto writer = quantize::find_format(format, "--");
    writer->adapt(layout);
    const models::TokenizerFiles tokenizer_files;
    fs::remove_all(folder);
    fs::create_directory(folder);
    writer->write({layout, tokenizer_files, stored_dtype,
                   [](const FileTensor& tensor) {
                     return at::randn(tensor.sizes) / 8 +
                            tensor.slot->start().value_or(std::pair(0, 0)).first;
                   },
                   [&](const FileTensor& tensor) { return rounded.at(tensor.name); }},
                  folder);
  }

  void write(const json& config, const std::string& format, const Scheme& scheme) {
    write(config, format, scheme, [&](const std::string&) { return scheme; });
  }

  LoadedModel load(LoadedModel::Integers integers = LoadedModel::Integers::kPacked,
                   at::ScalarType dtype = at::kFloat) const {
    return {folder, "--model", at::kCPU, dtype, integers};
  }

  LoadedModel load_for_inference(bool may_round, at::ScalarType dtype = at::kFloat) const {
    return {folder, "--model", at::kCPU, dtype, LoadedModel::ForInference{may_round}};
  }

  Tensor at_once(const LanguageModel& model) const {
    models::BlockRunner runner(model.config());
    return model.logits(model.decode(ids, runner).x_BSD);
  }

  Tensor in_pieces(const LanguageModel& model) const {
    models::KvCache cache(model.config());
    Tensors parts;
    for (const Tensor& part : ids.split_with_sizes({1, 9, 1, 1}, 1))
      parts.push_back(model.logits(model.extend(part, cache)));
    return at::cat(parts, 1);
  }

  static json family(const std::string& name) {
    json config = tiny_family(name);
    config.update({{"vocab_size", 96}, {"tie_word_embeddings", false}});
    return config;
  }

  static std::map<std::string, Tensor> parameters(LanguageModel& model) {
    std::map<std::string, Tensor> all;
    for (const auto& [name, slot] : model.named_parameters()) all[name] = **slot;
    return all;
  }

  static constexpr auto kExpanded = LoadedModel::Integers::kExpanded;
  const Tensor ids = at::randint(96, {2, 12}, at::kLong);
  at::ScalarType stored_dtype = at::kFloat;
  Scratch scratch;
  fs::path folder = scratch / "model";
  std::map<std::string, QuantizedWeight> rounded;
};

TEST_F(PackedModel, EachFamilyGivesTheLogitsOfItsExpandedWeightsAndHoldsNoneOfThem) {
  const auto mixed = [](const std::string& name) -> std::optional<Scheme> {
    if (name.find("experts.1.") != std::string::npos) return std::nullopt;
    if (name.find("experts.2.") != std::string::npos) return Scheme{{kAsymmetric, 3, 32}};
    return scheme_named(name.find("o_proj") != std::string::npos ? "W8A16" : "W4A16G32");
  };
  for (const std::string& name : kFamilies) {
    SCOPED_TRACE(name);
    write(family(name), "auto_round", scheme_named("W4A16G32"), mixed);
    LoadedModel packed = load();
    LoadedModel expanded = load(kExpanded);
    for (const auto& [parameter, values] : parameters(*packed.model)) {
      const bool is_projection =
          parameter.ends_with("_proj.weight") || parameter == "lm_head.weight";
      EXPECT_EQ(values.is_meta(), is_projection) << parameter;
    }
    for (const auto& [parameter, values] : parameters(*expanded.model))
      EXPECT_FALSE(values.is_meta()) << parameter;
    EXPECT_TRUE(at_once(*packed.model).equal(at_once(*expanded.model)));
    EXPECT_TRUE(close(in_pieces(*packed.model), at_once(*expanded.model), 1e-5));
  }
}

// The same folder without those forms, and outside InferenceMode, is the layers' plain ATen code.
TEST_F(PackedModel, EachFamilyGivesThePlainLogitsInItsFormForInference) {
  const auto some_layers = [](const std::string& name) {
    const bool rounds =
        name.find("experts.") != std::string::npos || name.ends_with("o_proj.weight");
    return rounds ? std::optional(scheme_named("W4A16G32")) : std::nullopt;
  };
  for (const std::string& name : kFamilies) {
    for (const at::ScalarType stored : {at::kFloat, at::kBFloat16}) {
      SCOPED_TRACE(name + " in " + c10::toString(stored));
      json config = family(name);
      config["tie_word_embeddings"] = name.starts_with('g') || name == "llama";
      stored_dtype = stored;
      at::manual_seed(1);  // No token is then close to a tie between experts.
      write(config, "auto_round", scheme_named("W4A16G32"), some_layers);
      ids.random_(96);
      const Tensor expected = at_once(*load(kExpanded).model);
      const LoadedModel exact = load_for_inference(/*may_round=*/false);
      const LoadedModel rounding = load_for_inference(/*may_round=*/true);
      EXPECT_TRUE(parameters(*exact.model).at("lm_head.weight").is_meta());
      EXPECT_TRUE(close(in_pieces(*exact.model), expected, 1e-5));
      const c10::InferenceMode inference;
      EXPECT_TRUE(close(at_once(*exact.model), expected, 1e-5));
      EXPECT_TRUE(close(in_pieces(*exact.model), expected, 1e-5));
      // An eighth of the rounding of one bfloat16.
      EXPECT_TRUE(close(at_once(*rounding.model), expected, 0x1p-11));
      EXPECT_TRUE(close(in_pieces(*rounding.model), expected, 0x1p-11));
    }
  }
}

TEST_F(PackedModel, ForInferenceBfloat16RoundsOnlyTheMatrices) {
  write(family("llama"), "auto_round", scheme_named("W4A16G32"), [](const std::string& name) {
    return name.ends_with("o_proj.weight") ? std::optional(scheme_named("W4A16G32")) : std::nullopt;
  });
  const LoadedModel plain = load();
  for (const auto& [name, layer] : models::linear_layers(*plain.model)) {
    if (!layer->weight->is_meta()) layer->weight->copy_(layer->weight->to(at::kBFloat16));
  }
  const Tensor table = parameters(*plain.model).at("model.embed_tokens.weight");
  table.copy_(table.to(at::kBFloat16));
  EXPECT_TRUE(close(at_once(*load_for_inference(/*may_round=*/false, at::kBFloat16).model),
                    at_once(*plain.model), 1e-5));
}

TEST_F(PackedModel, RegionsRunItEagerly) {
  write(family("llama"), "auto_round", scheme_named("W4A16G32"));
  const LoadedModel loaded = load();
  models::BlockRunner runner(loaded.model->config());
  runner.regions = models::BlockRegions(compile::RegionOptions{});
  EXPECT_TRUE(
      loaded.model->logits(loaded.model->decode(ids, runner).x_BSD).equal(at_once(*loaded.model)));
}

TEST_F(PackedModel, RunsInBfloat16) {
  json config = family("deepseek_v3");
  config["num_hidden_layers"] = 1;  // Without experts, which rounding could reroute.
  write(config, "auto_gptq", scheme_named("W4A16G32"));
  EXPECT_TRUE(close(in_pieces(*load(LoadedModel::Integers::kPacked, at::kBFloat16).model),
                    in_pieces(*load(kExpanded, at::kBFloat16).model), 0x1p-6));
}

TEST_F(PackedModel, NeverAllocatesItsFloatsNotEvenWhileLoading) {
  json config = family("qwen3_moe");
  config.update({{"hidden_size", 512}, {"moe_intermediate_size", 256}, {"num_hidden_layers", 1}});
  config.erase("mlp_only_layers");
  write(config, "auto_round", scheme_named("W4A16G32"));
  int64_t weights = 0;
  for (const auto& [name, weight] : rounded) weights += weight.codes.numel();
  kernels::take_peak_bytes();
  const size_t before = kernels::allocated_bytes();
  in_pieces(*load().model);
  const size_t peak = kernels::take_peak_bytes() - before;
  EXPECT_GT(peak, weights / 2);
  EXPECT_LT(peak, weights);
}

TEST_F(PackedModel, IntegerLayersRoundTheirInputsIfTheSchemeSaysSo) {
  write(family("qwen3_moe"), "llm_compressor", scheme_named("W8A8"));
  LoadedModel loaded = load();
  loaded.model->walk([&](nn::Module& module, const std::string& path) {
    const auto* layer = dynamic_cast<models::Linear*>(&module);
    if (layer == nullptr) return;
    const QuantizedWeight& weight = rounded.at(path + "weight");
    const Tensor x = at::randn({3, weight.codes.size(1)});
    const models::InputRounding rounding(*weight.scheme.inputs, at::kCPU);
    EXPECT_TRUE(layer->weight->is_meta()) << path;
    EXPECT_TRUE((*layer)(x).equal(kernels::linear(rounding(x), weight.dequantize()))) << path;
  });
}

TEST_F(PackedModel, SmallFloatsAreExpandedAndExpertsShareTheirLargestRange) {
  write(family("qwen3_moe"), "llm_compressor", scheme_named("FP8_STATIC"));
  LoadedModel loaded = load();
  const auto all = parameters(*loaded.model);
  EXPECT_TRUE(all.at("lm_head.weight").equal(rounded.at("lm_head.weight").dequantize()));
  Tensors ranges;
  for (int e = 0; e < 8; ++e)
    ranges.push_back(
        rounded.at(fmt::format("model.layers.0.mlp.experts.{}.up_proj.weight", e)).input_range);
  EXPECT_TRUE(close(all.at("model.layers.0.mlp.experts.up_proj.inputs.range"),
                    at::cat(ranges).amax(0), 1e-6));
}

TEST_F(PackedModel, LatentAttentionRoundsThePastAsItsProjectionWould) {
  json config = family("deepseek_v3");
  config["num_hidden_layers"] = 1;
  write(config, "llm_compressor", scheme_named("W4A8G32"), [](const std::string& name) {
    return name.ends_with("kv_b_proj.weight") ? std::optional(scheme_named("W4A8G32"))
                                              : std::nullopt;
  });
  const LoadedModel loaded = load();
  EXPECT_TRUE(close(in_pieces(*loaded.model), at_once(*loaded.model), 1e-5));
}

TEST_F(PackedModel, ExpertsThatRoundTheirInputsDifferentlyAreRefused) {
  write(family("qwen3_moe"), "llm_compressor", scheme_named("W8A8"), [](const std::string& name) {
    return name.find("experts.3.") == std::string::npos ? std::optional(scheme_named("W8A8"))
                                                        : std::nullopt;
  });
  EXPECT_THAT(rejection([&] { load(); }),
              HasSubstr("experts.3.gate_proj.weight round their inputs differently"));
}

// Of the mapping that starts at `data`.
int64_t resident_kilobytes(const void* data) {
  std::ifstream maps("/proc/self/smaps");
  const std::string start = fmt::format("{:x}-", reinterpret_cast<uintptr_t>(data));
  std::string word;
  while (maps >> word && !word.starts_with(start)) continue;
  while (maps >> word && word != "Rss:") continue;
  int64_t size = -1;
  maps >> size;
  return size;
}

TEST(MappedFile, PagesThatWereReadCanBeReleasedAndReadAgain) {
  const Scratch scratch;
  const std::string bytes(1 << 20, 'x');
  const MappedFile file(scratch.write("file", bytes));
  EXPECT_TRUE(file.bytes() == bytes);
  EXPECT_GT(resident_kilobytes(file.bytes().data()), 0);
  release_mapped_pages();
  EXPECT_EQ(resident_kilobytes(file.bytes().data()), 0);
  EXPECT_TRUE(file.bytes() == bytes);
}

}  // namespace
}  // namespace switchyard::test
