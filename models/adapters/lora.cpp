#include "models/adapters/lora.h"

#include <fmt/ranges.h>

#include <set>

#include "base/error.h"
#include "base/text.h"

namespace switchyard::models {
namespace {

using enum nn::Sharding;
using ModuleNames = std::set<std::string>;

constexpr std::string_view kRouterPart = ".mlp.gate.";

// A factor has the weight's split unless the rank has taken the place of the split dimension.
nn::Parameter& add_factor(nn::Module& owner, const char* name, const nn::Parameter& weight,
                          int64_t rank, nn::Sharding lost) {
  std::vector<int64_t> sizes = weight.whole_sizes();
  sizes[sizes.size() - (lost == kByOutput ? 2 : 1)] = rank;
  nn::Parameter& factor = owner.add_parameter(
      name, unallocated(sizes), weight.sharding() == lost ? kReplicated : weight.sharding());
  if (weight.is_always_float32()) factor.keep_float32();
  return factor;
}

// A pattern is a run of whole parts of a module's dotted name.
ModuleNames matching(const ModuleNames& modules, std::string pattern) {
  if (!pattern.starts_with('.')) pattern.insert(0, ".");
  if (!pattern.ends_with('.')) pattern += '.';
  ModuleNames found;
  for (const std::string& module : modules) {
    if (matches_part(pattern, "." + module + ".")) found.insert(module);
  }
  return found;
}

ModuleNames last_parts(const ModuleNames& modules) {
  ModuleNames parts;
  for (const std::string& module : modules) parts.insert(module.substr(module.rfind('.') + 1));
  return parts;
}

ModuleNames choose_saved(LanguageModel& model, const LoraConfig& config) {
  ModuleNames candidates;
  for (const auto& [name, slot] : model.named_parameters()) {
    if (name.ends_with(".weight") && slot->sharding() != kByExpert && !slot->is_frozen())
      candidates.insert(module_of(name));
  }
  ModuleNames saved;
  for (const std::string& pattern : config.modules_to_save) {
    ModuleNames found = matching(candidates, pattern);
    if (model.config().tie_embeddings && !matching({"lm_head"}, pattern).empty())
      found.insert("model.embed_tokens");
    require(!found.empty(), "lora.modules_to_save: '{}' matches no module that can be saved: {}",
            pattern, fmt::join(last_parts(candidates), ", "));
    saved.merge(found);
  }
  return saved;
}

ModuleNames choose_targets(const std::map<std::string, LinearLayer*>& layers,
                           const LoraConfig& config, const ModuleNames& saved) {
  ModuleNames candidates;
  for (const auto& [name, layer] : layers) {
    if (name.starts_with("model.layers.") && name.find(kRouterPart) == std::string::npos &&
        !layer->weight.is_frozen() && !saved.contains(module_of(name)))
      candidates.insert(module_of(name));
  }
  ModuleNames targets;
  for (const std::string& pattern : config.target_modules) {
    ModuleNames found =
        pattern == LoraConfig::kAllLinear ? candidates : matching(candidates, pattern);
    require(!found.empty(),
            "lora.target_modules: '{}' matches no layer that can take an adapter: {}", pattern,
            fmt::join(last_parts(candidates), ", "));
    targets.merge(found);
  }
  require(!targets.empty(), "lora.target_modules is empty; give patterns, or {}",
          LoraConfig::kAllLinear);
  return targets;
}

void require_whole_experts(const std::string& target, const ModuleNames& targets) {
  const std::string experts = target.substr(0, target.rfind('.') + 1);
  for (const char* name : {"gate_proj", "up_proj", "down_proj"}) {
    require(targets.contains(experts + name),
            "lora.target_modules has {} but not {}{}; servers need adapters on all three matrices "
            "of a layer's experts, or on none",
            target, experts, name);
  }
}

}  // namespace

LowRankUpdate& LowRankUpdate::add_to(LinearLayer& layer, int64_t rank, double scale,
                                     LowRankUpdate* sibling) {
  return layer.add_projection<LowRankUpdate>("lora", layer.weight, rank, scale, sibling);
}

// A starts as the weight of a torch.nn.Linear does, and B at zero.
LowRankUpdate::LowRankUpdate(const nn::Parameter& weight, int64_t rank, double scale,
                             LowRankUpdate* sibling)
    : a_RK(sibling ? sibling->a_RK : add_factor(*this, "a", weight, rank, kByOutput)),
      b_NR(add_factor(*this, "b", weight, rank, kByInput).start_at(0)),
      scale_(add_attr("scale", scale)) {
  const double bound = 1 / std::sqrt(static_cast<double>(a_RK->size(-1)));
  a_RK.start_between(-bound, bound);
}

Tensor LowRankUpdate::multiply(const Operands& in) const {
  const Tensor narrow = scaled(matmul({in.x, *a_RK, in.offsets_L}), scale_);
  return multiply_inner(in) + matmul({narrow, *b_NR, in.offsets_L});
}

void add_lora(LanguageModel& model, const LoraConfig& config) {
  if (!config.is_on()) return;
  const std::map<std::string, LinearLayer*> layers = linear_layers(model);
  const ModuleNames saved = choose_saved(model, config);
  const ModuleNames targets = choose_targets(layers, config, saved);
  for (const auto& [name, slot] : model.named_parameters()) {
    if (!saved.contains(module_of(name))) slot->freeze();
  }
  std::map<std::string, LowRankUpdate*> added;  // In the order of names, gate comes before up.
  for (const std::string& target : targets) {
    LinearLayer& layer = *layers.at(target + ".weight");
    require(!layer.has_projections(),
            "lora.target_modules: {} multiplies in its family's own way, so an adapter could not "
            "be merged into it; leave it out",
            target);
    if (layer.weight.sharding() == kByExpert) require_whole_experts(target, targets);
    LowRankUpdate* gate = added[name_in_gate(target + ".")];
    added[target + "."] = &LowRankUpdate::add_to(layer, config.r, config.scale(), gate);
  }
}

std::string module_of(const std::string& parameter) {
  const size_t router = parameter.find(kRouterPart);
  return parameter.substr(
      0, router == std::string::npos ? parameter.rfind('.') : router + kRouterPart.size() - 1);
}

std::string name_in_gate(std::string name) {
  constexpr std::string_view kUp = ".up_proj.";
  const size_t at = name.find(kUp, name.find(".experts."));
  return at == std::string::npos ? name : name.replace(at, kUp.size(), ".gate_proj.");
}

}  // namespace switchyard::models
