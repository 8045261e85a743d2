#include "models/config.h"

#include <map>

#include "base/text.h"
#include "models/family.h"
#include "models/hf/wrapper.h"

namespace switchyard::models {
namespace {

using nlohmann::json;

constexpr const char* kCustomArchitecture = "SwitchyardForCausalLM";
constexpr const char* kBaseType = "base_model_type";

std::map<std::string, RouterReader>& routers() {
  static std::map<std::string, RouterReader> all;
  return all;
}

template <typename Entry>
const Entry& find(const std::map<std::string, Entry>& all, const char* key, const json& name) {
  const auto found = name.is_string() ? all.find(name.get<std::string>()) : all.end();
  if (found != all.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const auto& entry : all) names.push_back(entry.first);
  require(!names.empty(), "{} = {} needs the program that defines it; this one has none", key,
          name.dump());
  require(!name.is_null(), "{} is missing; set it to one of {}", key, fmt::join(names, ", "));
  reject("{} = {} is not supported; this program has {}", key, name.dump(), fmt::join(names, ", "));
}

void use_custom_router(const json& name, ConfigReader& file, ModelConfig& config) {
  require(config.num_experts > 0, "router = {} needs a model with experts", name.dump());
  require(wrapper_of(file.all()) == nullptr,
          "router = {} cannot go into a multimodal model, whose loaders would run the stock one",
          name.dump());
  find(routers(), "router", name)(file, config);
  config.custom_router = name;
  file.write(kBaseType, config.family);
  file.write("model_type", kCustomModelType);
  file.write("architectures", json::array({kCustomArchitecture}));
}

void fill_in_mixers(ModelConfig& config) {
  bool has_default = false;
  const auto fill_in = [&](LayerConfig& layer) {
    if (layer.mixer.make) return;
    has_default = true;
    MixerSpec spec = default_mixer(config);
    spec.name = layer.mixer.name;
    spec.kind = layer.mixer.kind;
    layer.mixer = std::move(spec);
  };
  std::ranges::for_each(config.layers, fill_in);
  if (config.prediction) fill_in(config.prediction->layer);
  if (config.make_attention && !has_default) {
    throw std::invalid_argument(
        fmt::format("{} sets make_attention, but each layer has a mixer already; set "
                    "LayerConfig::mixer instead",
                    config.family));
  }
}

// Those that it reads of the plainest model with experts.
std::vector<std::string> keys_of_router(const RouterReader& read) {
  json empty = json::object();
  ConfigReader file(empty);
  ModelConfig config = read_decoder(file, {.architecture = kCustomArchitecture});
  read_heads(file, config);
  read_experts(file, config, {.count_key = "num_experts", .count = 128, .top_k = 8, .size = 768});
  read(file, config);
  return file.keys_read();
}

// A section that names its type replaces the base's, and any other adds to it. Either way the base
// keeps its theta, and which channels turn. Sections by type of layer simply merge.
void merge_rope(json& base, const json& overrides) {
  constexpr const char* kBesideScaling[] = {"rope_theta", "partial_rotary_factor"};
  const auto is_given = [&](const char* key) { return overrides.contains(key); };
  const auto is_by_layer_type = [](const json& config) {
    const json& sections = member(config, "rope_parameters");
    return sections.contains("full_attention") || sections.contains("sliding_attention");
  };
  const bool scales = is_given("rope_scaling");
  if ((!scales && !is_given("rope_parameters") && std::ranges::none_of(kBesideScaling, is_given)) ||
      is_by_layer_type(base) || is_by_layer_type(overrides))
    return;
  json section;
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    json own = base.value(key, json());
    if (!own.is_object()) continue;
    for (const char* kept : kBesideScaling) {
      if (own.contains(kept)) base[kept] = own[kept];
      own.erase(kept);
    }
    base.erase(key);
    if (!own.empty()) section = own;
  }
  const char* key = scales || !is_given("rope_parameters") ? "rope_scaling" : "rope_parameters";
  const json given = overrides.value(key, json::object());
  const bool is_replaced = given.contains("rope_type") || given.contains("type");
  for (const auto& [name, value] : section.items()) {
    if (!is_replaced || name.starts_with("mrope_")) base[key][name] = value;
  }
}

}  // namespace

void register_router(const std::string& name, RouterReader read) {
  if (!routers().emplace(name, std::move(read)).second)
    throw std::invalid_argument(fmt::format("there is a router named {} already", name));
}

std::vector<int64_t> ModelConfig::dependent_layers(int64_t seq_len) const {
  std::vector<int64_t> all;
  for (int64_t i = 0; i < num_layers; ++i) {
    const auto [keys, is_shared] = layers[i].mixer.selection;
    if (is_shared && seq_len > keys) all.push_back(i);
  }
  return all;
}

int64_t ModelConfig::num_expert_layers() const {
  return std::ranges::count(layers, true, &LayerConfig::has_experts);
}

ModelConfig parse_model_config(json json) {
  if (json.value("model_type", nlohmann::json()) == kCustomModelType) {
    json["model_type"] = json.value(kBaseType, nlohmann::json());
    json.erase("architectures");
  }
  json.erase(kBaseType);
  json = unwrapped(std::move(json));
  ConfigReader file(json);
  const nlohmann::json type = file.peek("model_type");
  reject_if_known_to_be_unbuilt(type);
  ModelConfig config = find(families(), "model_type", type).read(file);
  config.family = type;
  if (const Wrapper* wrapper = wrapper_of(json)) config.file_layout.body = wrapper->body;
  if (config.num_expert_layers() == 0) config.num_experts = config.top_k = 0;
  if (config.prediction) config.prediction->layer.has_experts = config.num_experts > 0;
  if (const auto router = file.peek("router"); !router.is_null())
    use_custom_router(router, file, config);
  fill_in_mixers(config);
  config.keys = file.keys_read();
  config.json = std::move(json);
  return config;
}

std::vector<std::string> model_config_keys() {
  std::vector<std::string> keys;
  for (const auto& [type, family] : families())
    std::ranges::move(parse_model_config({{"model_type", type}}).keys, std::back_inserter(keys));
  for (const auto& [name, read] : routers())
    std::ranges::move(keys_of_router(read), std::back_inserter(keys));
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  return keys;
}

void require_own_keys(const ModelConfig& config, const json& overrides) {
  for (const auto& [key, value] : overrides.items()) {
    if (value.is_null() || std::ranges::count(config.keys, key) > 0) continue;
    require(config.num_experts > 0 || key.find("expert") == std::string::npos,
            "{} has no {}, since it is dense; model.upcycle gives it experts", config.family, key);
    reject("{} has no {}; the nearest of its keys is {}", config.family, key,
           nearest(key, config.keys));
  }
}

json merge_model_config(json base, const json& overrides) {
  if (overrides.empty()) return base;
  const auto is_given = [&](const char* key) { return overrides.contains(key); };
  if (std::ranges::any_of(kExpertCountKeys, is_given)) {
    for (const char* key : kExpertCountKeys) base.erase(key);
  }
  if (is_given("model_type") && base.value("model_type", json()) != overrides["model_type"])
    base.erase("architectures");
  merge_rope(base, overrides);
  base.update(overrides, /*merge_objects=*/true);
  return base;
}

}  // namespace switchyard::models
