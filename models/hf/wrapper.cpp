#include "models/hf/wrapper.h"

namespace switchyard::models {
namespace {

// Loaders look for these in the wrapper's config, which therefore outranks the inner one.
constexpr const char* kOuterKeys[] = {"tie_word_embeddings", "dtype", "torch_dtype",
                                      "quantization_config"};

// The language model takes these from the wrapper if it has none.
constexpr const char* kTokenKeys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};

const Wrapper* wrapper_named(const nlohmann::json& model_type) {
  for (const auto& [name, family] : families()) {
    if (family.wrapper && model_type == family.wrapper->model_type) return &*family.wrapper;
  }
  return nullptr;
}

}  // namespace

nlohmann::json unwrapped(nlohmann::json config) {
  const Wrapper* wrapper = wrapper_named(member(config, "model_type"));
  if (wrapper == nullptr) return config;
  nlohmann::json text = member(config, "text_config");
  if (text.is_null()) {
    config["model_type"] = wrapper->text_type;
    return config;
  }
  require(text.is_object(), "text_config must be a section, not {}", text.dump());
  if (text["model_type"].is_null() || text["model_type"] == wrapper->model_type)
    text["model_type"] = wrapper->text_type;
  for (const char* key : kOuterKeys) {
    if (!member(config, key).is_null()) text[key] = config[key];
    config.erase(key);
  }
  for (const char* key : kTokenKeys) {
    if (member(text, key).is_null() && config.contains(key)) text[key] = config[key];
  }
  config.erase("text_config");
  text[kOuterConfig] = std::move(config);
  return text;
}

nlohmann::json wrapped(nlohmann::json config) {
  if (wrapper_of(config) == nullptr) return config;
  nlohmann::json outer = std::move(config[kOuterConfig]);
  for (const char* key : kOuterKeys) {
    if (config.contains(key)) outer[key] = config[key];
  }
  for (const char* key : {kOuterConfig, "quantization_config"}) config.erase(key);
  outer["text_config"] = std::move(config);
  return outer;
}

const Wrapper* wrapper_of(const nlohmann::json& unwrapped_config) {
  return wrapper_named(member(member(unwrapped_config, kOuterConfig), "model_type"));
}

}  // namespace switchyard::models
