// llm_compressor: the layouts of formats/compressed_tensors.h.
#include <fmt/format.h>

#include <set>

#include "models/hf/file_names.h"
#include "quantize/export/folder_format.h"

namespace switchyard::quantize {
namespace {

using formats::Encoding;
using formats::kWholeRow;
using formats::kWholeTensor;
using formats::Packing;
using nlohmann::json;
using enum formats::Grid;

// Integer hardware multiplies by these as they lie.
bool is_int8_product(const Scheme& scheme) {
  return scheme.weights.is_integer() && scheme.weights.bits == 8 && scheme.inputs;
}

const char* format_of(const Scheme& scheme) {
  switch (scheme.weights.grid) {
    case kFp8:
      return "float-quantized";
    case kMx:
      return scheme.weights.bits == 4 ? "mxfp4-pack-quantized" : "mxfp8-quantized";
    case kNvfp4:
      return "nvfp4-pack-quantized";
    default:
      return is_int8_product(scheme) ? "int-quantized" : "pack-quantized";
  }
}

// `row` is the strategy that has a scale for each row.
json describe(const Encoding& encoding, const char* row, const json& dynamic) {
  json args = {{"num_bits", encoding.bits},
               {"type", encoding.is_integer() ? "int" : "float"},
               {"symmetric", encoding.grid != kAsymmetric},
               {"dynamic", dynamic}};
  if (encoding.group_size < 1) {
    args["strategy"] = encoding.group_size == kWholeTensor ? "tensor" : row;
  } else if (encoding.group_rows > 1) {
    args["strategy"] = "block";
    args["block_structure"] = {encoding.group_rows, encoding.group_size};
  } else {
    args["strategy"] = encoding.grid == kNvfp4 ? "tensor_group" : "group";
    args["group_size"] = encoding.group_size;
  }
  if (encoding.grid == kMx) args["scale_dtype"] = "torch.uint8";
  if (encoding.grid == kNvfp4) args["scale_dtype"] = "torch.float8_e4m3fn";
  return args;
}

json config_group(const Scheme& scheme, const std::set<std::string>& targets) {
  json group = {{"targets", targets},
                {"format", format_of(scheme)},
                {"weights", describe(scheme.weights, "channel", false)}};
  if (scheme.inputs) {
    group["input_activations"] =
        describe(*scheme.inputs, "token",
                 scheme.inputs->grid == kNvfp4 ? json("local") : json(!scheme.has_input_scale()));
  }
  return group;
}

// What names a layer in a config group's `targets`, or in `ignore`.
std::vector<std::string> targets_of(const FolderLayer& layer) {
  if (layer.is_tower) return {fmt::format("re:{}\\..*", name_pattern(layer.names[0]))};
  // vLLM's draft models, whose layers are float, know only the fused names.
  if (!layer.is_expert()) return layer.scheme ? layer.names : layer.all_names();
  if (!layer.is_uniform) return {"re:" + whole_names_pattern(layer.names)};
  // vLLM renames the projections in a pattern, and then looks them up under their old names.
  std::vector<std::string> patterns = layer.fused_names;
  for (std::string& each : patterns) each = fmt::format("re:{}.*", name_pattern(each));
  return patterns;
}

// transformers turns the experts into floats as it loads them, and passes on only their scales.
bool transformers_expands(const Scheme& scheme) {
  const Encoding& weights = scheme.weights;
  if (weights.grid == kFp8) return weights.group_size < 1;
  if (weights.grid == kMx) return weights.bits == 4;
  return weights.grid == kSymmetric && !is_int8_product(scheme);
}

// Why transformers cannot load an expert, or null.
const char* find_unexpanded(const models::ModelConfig& config, const FolderPlan& plan,
                            const FolderLayer& expert) {
  if (expert.scheme && (config.file_layout.stacked || !transformers_expands(*expert.scheme)))
    return "it cannot unpack such experts";
  if (config.file_layout.stacked) return nullptr;
  const auto rounded = std::ranges::find_if(
      plan.layers, [](const FolderLayer& layer) { return layer.scheme && layer.is_expert(); });
  const Scheme of_all =
      rounded == plan.layers.end() ? plan.usual : rounded->scheme.value_or(plan.usual);
  const bool is_taken = expert.scheme ? expert.scheme == of_all : of_all.weights.grid == kFp8;
  return is_taken ? nullptr : "it takes the experts of all layers to be packed, in one scheme";
}

// Whether vLLM has a kernel for it that does not depend on the GPU or on the layer's shape.
bool vllm_multiplies(const Scheme& scheme, bool is_expert) {
  const Encoding& weights = scheme.weights;
  if (weights.is_integer()) {
    if (weights.grid == kAsymmetric && weights.bits != 4) return false;
    if (is_int8_product(scheme))
      return weights.grid == kSymmetric && weights.group_size == kWholeRow;
    return !scheme.inputs || !is_expert;
  }
  if (weights.grid != kFp8 || weights.group_rows > 1) return true;
  if (!is_expert) return weights.group_size < 1;
  return scheme.inputs && scheme.inputs->group_size == weights.group_size;
}

class CompressedFormat final : public PackedFormat {
 public:
  using PackedFormat::PackedFormat;

 private:
  models::FileLayout expert_layout(const models::FileLayout& published) const override {
    return published.stacked ? models::one_by_one(published) : published;
  }

  // transformers unpacks experts only for the families whose files have them one by one.
  bool packs_experts_unasked(const models::FileLayout& published) const override {
    return !published.stacked;
  }

  std::optional<Obstacle> find_experts_obstacle(
      const models::FileLayout& published, const std::optional<Scheme>& scheme) const override {
    if (!scheme || !published.interleaved) return std::nullopt;
    return Obstacle{"its readers cannot load this family's experts packed", "fake"};
  }

  std::vector<Unloadable> find_unloadable(const models::ModelConfig& config, const FolderPlan& plan,
                                          const FolderLayer& layer) const override {
    std::vector<Unloadable> all;
    if (layer.is_expert()) {
      if (const char* reason = find_unexpanded(config, plan, layer))
        all.push_back({kTransformers, reason});
    }
    if (!layer.scheme) return all;
    if (!vllm_multiplies(*layer.scheme, layer.is_expert())) {
      all.push_back({kVllm, "its usual GPU kernels do not take such a layer"});
    } else if (layer.scheme->weights.is_integer() && !is_int8_product(*layer.scheme) &&
               !has_served_groups(config, layer)) {
      all.push_back({kVllm, kServedGroups});
    }
    return all;
  }

  Scheme as_stored(Scheme scheme, int64_t inputs) const override {
    const auto fit = [&](Encoding& encoding) {
      const bool has_any_size = encoding.is_integer() || encoding.grid == kFp8;
      if (has_any_size && encoding.group_rows == 1 && encoding.group_size > inputs)
        encoding.group_size = kWholeRow;
    };
    fit(scheme.weights);
    if (scheme.inputs) fit(*scheme.inputs);
    return scheme;
  }

  std::optional<Obstacle> find_obstacle(const FileTensor& tensor, const Scheme& scheme,
                                        const Scheme& /*usual*/) const override {
    if (scheme.weights.grid >= kQ41) return Obstacle{"only GGUF has that type", "gguf:q4_k_m"};
    const int64_t inputs = tensor.sizes[1];
    for (const Encoding& each : {scheme.weights, scheme.inputs.value_or(scheme.weights)}) {
      if (each.group_size > 0 && each.group_rows == 1 && inputs % each.group_size != 0)
        return Obstacle{fmt::format("the group_size must divide its {} inputs", inputs), "fake"};
    }
    return std::nullopt;
  }

  Packing packing(const Scheme& scheme, const json& /*config*/) const override {
    return is_int8_product(scheme) ? Packing::kCompressedBytes : Packing::kCompressed;
  }

  json quantization_config(const FolderPlan& plan) const override {
    std::set<std::string> ignored;
    std::map<Scheme, std::set<std::string>> exceptions;
    for (const FolderLayer& layer : plan.layers) {
      if (layer.scheme == plan.usual) continue;
      std::set<std::string>& targets = layer.scheme ? exceptions[*layer.scheme] : ignored;
      std::ranges::move(targets_of(layer), std::inserter(targets, targets.end()));
    }
    json groups = {{"group_0", config_group(plan.usual, {"Linear"})}};
    std::string format = format_of(plan.usual);
    for (const auto& [scheme, targets] : exceptions) {
      const std::string name = fmt::format("group_{}", groups.size());
      groups[name] = config_group(scheme, targets);
      if (format != format_of(scheme)) format = "mixed-precision";
    }
    return {{"quant_method", "compressed-tensors"},
            {"quantization_status", "compressed"},
            {"format", format},
            {"config_groups", groups},
            {"ignore", ignored}};
  }
};

}  // namespace

std::unique_ptr<Format> make_compressed_format(const std::string& name, const std::string& prefix) {
  return std::make_unique<CompressedFormat>(name, prefix);
}

}  // namespace switchyard::quantize
