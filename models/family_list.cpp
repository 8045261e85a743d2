// The families that this program has.
#include "models/family.h"

namespace switchyard::models {

// Each name is that of a function in families/.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SWITCHYARD_FAMILY(name)  \
  extern Family name##_family(); \
  all.push_back(name##_family())
// NOLINTEND(bugprone-macro-parentheses)

static std::vector<Family> shipped_families() {
  std::vector<Family> all;
  SWITCHYARD_FAMILY(deepseek_v2);
  SWITCHYARD_FAMILY(deepseek_v3);
  SWITCHYARD_FAMILY(deepseek_v32);
  SWITCHYARD_FAMILY(gemma3);
  SWITCHYARD_FAMILY(gemma4);
  SWITCHYARD_FAMILY(glm4_moe);
  SWITCHYARD_FAMILY(glm4_moe_lite);
  SWITCHYARD_FAMILY(glm_moe_dsa);
  SWITCHYARD_FAMILY(gpt_oss);
  SWITCHYARD_FAMILY(granitemoe);
  SWITCHYARD_FAMILY(kimi_k2);
  SWITCHYARD_FAMILY(llama);
  SWITCHYARD_FAMILY(minimax_m2);
  SWITCHYARD_FAMILY(mistral);
  SWITCHYARD_FAMILY(mixtral);
  SWITCHYARD_FAMILY(olmoe);
  SWITCHYARD_FAMILY(qwen2);
  SWITCHYARD_FAMILY(qwen2_moe);
  SWITCHYARD_FAMILY(qwen3);
  SWITCHYARD_FAMILY(qwen3_5);
  SWITCHYARD_FAMILY(qwen3_5_moe);
  SWITCHYARD_FAMILY(qwen3_moe);
  SWITCHYARD_FAMILY(qwen3_next);
  return all;
}

#undef SWITCHYARD_FAMILY

namespace {

constexpr std::pair<const char*, const char*> kUnbuilt[] = {
    {"dbrx", "LayerNorm, and one matrix for queries, keys and values"},
    {"deepseek_v4", "compressed attention, hyper-connections and routing by hash"},
    {"kimi_k3", "Kimi delta attention, and experts in a latent space"},
    {"llama4", "chunked attention, and experts whose inputs are scaled by their gates"},
    {"mimo", "its own form of the layers for multi-token prediction"},
    {"mimo_v2_flash", "values that are scaled, and narrower than their keys"},
    {"minimax_m3", "block-sparse attention"},
    {"phi3", "LongRoPE, and one matrix for queries, keys and values"},
    {"phimoe", "the SparseMixer router, LongRoPE and LayerNorm"}};

void insert_family(std::map<std::string, Family>& all, const Family& family) {
  if (family.model_types.empty() || !family.read)
    throw std::invalid_argument("a family needs its model_types, and a function to read it");
  for (const std::string& model_type : family.model_types) {
    if (model_type == kCustomModelType || !all.emplace(model_type, family).second)
      throw std::invalid_argument(fmt::format("the model_type {} is taken", model_type));
  }
}

std::map<std::string, Family>& registered_families() {
  static std::map<std::string, Family> registered = [] {
    std::map<std::string, Family> all;
    for (const Family& family : shipped_families()) insert_family(all, family);
    return all;
  }();
  return registered;
}

}  // namespace

void add_family(const Family& family) { insert_family(registered_families(), family); }

void register_family(const std::string& model_type, FamilyReader read) {
  add_family({.model_types = {model_type}, .read = std::move(read)});
}

const std::map<std::string, Family>& families() { return registered_families(); }

void reject_if_known_to_be_unbuilt(const nlohmann::json& model_type) {
  for (const auto& [name, needs] : kUnbuilt) {
    require(model_type != name || families().contains(name),
            "model_type = \"{}\" is not supported yet, since it needs {}", name, needs);
  }
}

const Family& family_named(const std::string& model_type) {
  static const Family unknown;
  const auto found = families().find(model_type);
  return found == families().end() ? unknown : found->second;
}

}  // namespace switchyard::models
