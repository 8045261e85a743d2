// auto_round, auto_gptq and auto_awq: integer weights in the layouts of formats/gptq.h.
#include <fmt/format.h>

#include <set>

#include "models/hf/file_names.h"
#include "models/hf/wrapper.h"
#include "quantize/export/folder_format.h"

namespace switchyard::quantize {
namespace {

using formats::Encoding;
using formats::Grid;
using formats::Packing;
using nlohmann::json;

bool is_symmetric(const Scheme& scheme) { return scheme.weights.grid == Grid::kSymmetric; }

bool is_awq(const Scheme& scheme) { return !is_symmetric(scheme) && scheme.weights.bits == 4; }

bool is_head(const FolderLayer& layer) { return layer.names.back() == kHeadLayer; }

json describe(const Scheme& scheme) {
  return {{"bits", scheme.weights.bits},
          {"group_size", scheme.weights.group_size},
          {"sym", is_symmetric(scheme)}};
}

// Readers give the usual scheme to the layers in blocks, and leave the head float.
bool is_exception(const FolderLayer& layer, const Scheme& usual) {
  return is_head(layer) ? layer.scheme.has_value() : layer.scheme != usual;
}

class IntegerFormat : public PackedFormat {
 public:
  using PackedFormat::PackedFormat;

  bool always_stores_zeros() const override { return true; }

 protected:
  // auto-round's loader takes every family's experts apart, under the usual names.
  models::FileLayout expert_layout(const models::FileLayout& published) const override {
    return models::one_by_one(published);
  }

  bool packs_experts_unasked(const models::FileLayout& /*published*/) const override {
    return true;
  }

  std::optional<Obstacle> find_experts_obstacle(
      const models::FileLayout& published, const std::optional<Scheme>& /*scheme*/) const override {
    if (!published.interleaved) return std::nullopt;
    return Obstacle{"vLLM would leave this family's experts unfilled", "mxfp4"};
  }

  std::vector<Unloadable> find_unloadable(const models::ModelConfig& config,
                                          const FolderPlan& /*plan*/,
                                          const FolderLayer& layer) const override {
    std::vector<Unloadable> all;
    if (layer.is_expert() && config.file_layout.interleaved)
      all.push_back({kVllm, "it leaves this family's experts unfilled, except in mxfp4"});
    if (layer.is_expert() && config.file_layout.gate != models::FileLayout().gate) {
      constexpr const char* kReason =
          "it knows only the published names, which llm_compressor keeps";
      all.push_back({"SGLang", kReason});
      if (!models::family_named(config.family).serving.takes_renamed_experts)
        all.push_back({kVllm, kReason});
    }
    if (layer.scheme && !has_served_groups(config, layer)) all.push_back({kVllm, kServedGroups});
    return all;
  }

  // For the formats that transformers reads with auto-round's loader.
  static void add_unfilled_tower(const models::ModelConfig& config, const FolderLayer& layer,
                                 std::vector<Unloadable>& all) {
    if (layer.scheme && models::wrapper_of(config.json) != nullptr &&
        models::family_named(config.family).serving.splits_tower_weights)
      all.push_back(
          {kTransformers, "it then leaves the vision tower unfilled, except in llm_compressor"});
  }

  Scheme as_stored(Scheme scheme, int64_t inputs) const override {
    Encoding& weights = scheme.weights;
    if (weights.is_integer()) weights.group_size = std::min(weights.group_size, inputs);
    return scheme;
  }

  std::optional<Obstacle> find_obstacle(const FileTensor& tensor, const Scheme& scheme,
                                        const Scheme& /*usual*/) const override {
    const Encoding& weights = scheme.weights;
    const int64_t inputs = tensor.sizes[1];
    if (weights.grid >= Grid::kQ41) return Obstacle{"only GGUF has that type", "gguf:q4_k_m"};
    if (inputs % weights.width(inputs) != 0) {
      return Obstacle{fmt::format("the group_size must divide its {} inputs", inputs), "fake"};
    }
    if (!weights.is_integer() || scheme.inputs)
      return Obstacle{"it holds only integer weights, with float inputs", "llm_compressor"};
    if (weights.height(tensor.sizes[0]) > 1)
      return Obstacle{"its groups lie within rows", "llm_compressor"};
    if (tensor.sizes[0] % 32 != 0 || inputs % 32 != 0) {
      return Obstacle{
          fmt::format("32 must divide its {} outputs and {} inputs", tensor.sizes[0], inputs),
          "llm_compressor"};
    }
    return std::nullopt;
  }
};

class AutoRoundFormat final : public IntegerFormat {
 public:
  using IntegerFormat::IntegerFormat;

  bool mixes_experts() const override { return true; }

 private:
  // Unlike the others, it gives GPT-OSS a folder that transformers loads.
  std::optional<Obstacle> find_experts_obstacle(
      const models::FileLayout& /*published*/,
      const std::optional<Scheme>& /*scheme*/) const override {
    return std::nullopt;
  }

  std::vector<Unloadable> find_unloadable(const models::ModelConfig& config, const FolderPlan& plan,
                                          const FolderLayer& layer) const override {
    std::vector<Unloadable> all = IntegerFormat::find_unloadable(config, plan, layer);
    add_unfilled_tower(config, layer, all);
    if (!layer.scheme ||
        (is_symmetric(*layer.scheme) ? is_symmetric(plan.usual)
                                     : is_awq(*layer.scheme) && is_awq(plan.usual)))
      return all;
    for (const char* loader : {kVllm, "SGLang"})
      all.push_back({loader, "it takes zero points only if every layer has them, at 4 bits"});
    return all;
  }

  // In the file, and in a model that a loader has made of it.
  static std::string block_names(const FolderPlan& plan) {
    if (plan.body == models::FileLayout().body) return "model.layers";
    return fmt::format("{}layers", fmt::join(models::kBodies, "layers,"));
  }

  static const char* packing_format(const FolderPlan& plan) {
    const auto all = [&](const auto& holds) {
      return std::ranges::all_of(plan.layers, [&](const FolderLayer& layer) {
        return !layer.scheme || holds(*layer.scheme);
      });
    };
    if (all(is_symmetric)) return kGptqPacking;
    if (all(is_awq)) return kAwqPacking;
    return "auto_round";
  }

  Packing packing(const Scheme& /*scheme*/, const json& config) const override {
    const json& name = config.at("packing_format");
    if (name == kGptqPacking) return Packing::kGptq;
    return name == kAwqPacking ? Packing::kAwq : Packing::kGptqPlainZeros;
  }

  json quantization_config(const FolderPlan& plan) const override {
    json extra = json::object();
    for (const FolderLayer& layer : plan.layers) {
      if (!is_exception(layer, plan.usual)) continue;
      for (const std::string& name : layer.all_names()) {
        extra[name] = layer.scheme ? describe(*layer.scheme) : json{{"bits", 16}};
        extra[name]["data_type"] = layer.scheme ? "int" : "fp";
      }
    }
    json config = describe(plan.usual);
    config.update({{"quant_method", "auto-round"},
                   {"packing_format", packing_format(plan)},
                   {"autoround_version", "0.16.1"},  // The release whose format this is.
                   {"data_type", "int"},
                   {"block_name_to_quantize", block_names(plan)},
                   {"extra_config", extra}});
    return config;
  }
};

class GptqFormat final : public IntegerFormat {
 public:
  using IntegerFormat::IntegerFormat;

 private:
  std::optional<Obstacle> find_obstacle(const FileTensor& tensor, const Scheme& scheme,
                                        const Scheme& usual) const override {
    if (auto obstacle = IntegerFormat::find_obstacle(tensor, scheme, usual)) return obstacle;
    if (is_symmetric(scheme)) return std::nullopt;
    return Obstacle{"it stores each zero point less one, and an asymmetric one may be 0",
                    "auto_round"};
  }

  std::vector<Unloadable> find_unloadable(const models::ModelConfig& config, const FolderPlan& plan,
                                          const FolderLayer& layer) const override {
    std::vector<Unloadable> all = IntegerFormat::find_unloadable(config, plan, layer);
    add_unfilled_tower(config, layer, all);
    if (!layer.scheme) return all;
    if (layer.scheme->weights.bits < 4) all.push_back({kVllm, "it takes GPTQ at 4 or 8 bits"});
    if (layer.is_expert() && layer.scheme != plan.usual && !suits_marlin_experts(config))
      all.push_back({kVllm, "at this hidden_size it gives all experts the usual scheme"});
    return all;
  }

  Packing packing(const Scheme& /*scheme*/, const json& /*config*/) const override {
    return Packing::kGptqIndexed;
  }

  json quantization_config(const FolderPlan& plan) const override {
    constexpr std::string_view kLayers = ".layers.";
    json dynamic = json::object();
    std::set<std::string> in_blocks;
    bool has_head = false;
    for (const FolderLayer& layer : plan.layers) {
      if (is_exception(layer, plan.usual)) {
        dynamic[(layer.scheme ? "+:" : "-:") + whole_names_pattern(layer.all_names())] =
            layer.scheme ? describe(*layer.scheme) : json::object();
      }
      if (!layer.scheme) continue;
      if (is_head(layer)) {
        has_head = true;
        in_blocks.emplace(kHeadLayer);  // vLLM takes whatever is not listed for floats.
        continue;
      }
      for (const std::string& name : layer.names)
        in_blocks.insert(name.substr(name.find('.', name.find(kLayers) + kLayers.size()) + 1));
    }
    json config = describe(plan.usual);
    config.update({{"quant_method", "gptq"},
                   {"desc_act", false},
                   {"true_sequential", false},
                   {"damp_percent", 0.01},
                   {"lm_head", has_head},
                   {"modules_in_block_to_quantize", json::array({json(in_blocks)})},
                   {"dynamic", dynamic}});
    return config;
  }
};

class AwqFormat final : public IntegerFormat {
 public:
  using IntegerFormat::IntegerFormat;

 private:
  std::optional<Obstacle> find_obstacle(const FileTensor& tensor, const Scheme& scheme,
                                        const Scheme& usual) const override {
    if (auto obstacle = IntegerFormat::find_obstacle(tensor, scheme, usual)) return obstacle;
    if (scheme.weights.bits != 4) return Obstacle{"it holds only 4 bits", "auto_round"};
    if (tensor.name.starts_with(kHeadLayer))
      return Obstacle{"its readers leave the head float", "auto_round"};
    if (scheme == usual) return std::nullopt;
    return Obstacle{
        fmt::format("all its layers have one scheme, here {}, with no group wider than a layer",
                    usual.name()),
        "auto_round"};
  }

  Packing packing(const Scheme& /*scheme*/, const json& /*config*/) const override {
    return Packing::kAwq;
  }

  json quantization_config(const FolderPlan& plan) const override {
    std::set<std::string> floats;
    for (const FolderLayer& layer : plan.layers) {
      if (!layer.scheme) std::ranges::move(layer.all_names(), std::inserter(floats, floats.end()));
    }
    json config = describe(plan.usual);
    // Symmetric weights have zero points in the file too, and vLLM fails if it is told otherwise.
    config.update({{"quant_method", "awq"},
                   {"version", "gemm"},
                   {"zero_point", true},
                   {"modules_to_not_convert", floats}});
    return config;
  }
};

}  // namespace

std::unique_ptr<Format> make_auto_round_format(const std::string& name, const std::string& prefix) {
  return std::make_unique<AutoRoundFormat>(name, prefix);
}

std::unique_ptr<Format> make_gptq_format(const std::string& name, const std::string& prefix) {
  return std::make_unique<GptqFormat>(name, prefix);
}

std::unique_ptr<Format> make_awq_format(const std::string& name, const std::string& prefix) {
  return std::make_unique<AwqFormat>(name, prefix);
}

}  // namespace switchyard::quantize
