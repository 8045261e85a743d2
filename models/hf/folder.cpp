#include "models/hf/folder.h"

#include <fnmatch.h>

#include "base/error.h"
#include "models/hf/folder_files.h"
#include "models/hf/wrapper.h"

namespace switchyard::models {

nlohmann::json read_config_json(const fs::path& folder, std::string_view key) {
  require(!folder.empty(), "{} is missing; give a Hugging Face folder", key);
  std::error_code ignored;
  require(fs::is_directory(folder, ignored), "{}: {} is not a folder", key, folder.string());
  return unwrapped(read_json_object(file_within(folder, "config.json")));
}

ModelConfig read_model_config(const fs::path& folder, std::string_view key) {
  nlohmann::json json = read_config_json(folder, key);
  nlohmann::json only_in_training = nlohmann::json::object();
  for (const char* name : {"attention_dropout", "router_jitter_noise"}) {
    if (json.contains(name)) only_in_training[name] = std::exchange(json[name], 0.0);
  }
  try {
    ModelConfig config = parse_model_config(std::move(json));
    config.json.update(only_in_training);
    return config;
  } catch (const InputError& error) {
    reject("{}: {}", (folder / "config.json").string(), error.what());
  }
}

void write_config_json(const fs::path& folder, const ModelConfig& config, at::ScalarType dtype,
                       const Carried& carried, const nlohmann::json& quantization) {
  nlohmann::json json = config.json;
  // transformers 5 reads the first, transformers 4 the second.
  json["dtype"] = json["torch_dtype"] = std::string(c10::getDtypeNames(dtype).first);
  carried.write_code(folder);
  carried.describe(config, json);
  json.erase("quantization_config");
  if (!quantization.is_null()) json["quantization_config"] = quantization;
  write_json(folder / "config.json", wrapped(std::move(json)));
}

bool holds_model(const fs::path& folder) {
  std::error_code ignored;
  return std::ranges::any_of(
      std::array{"config.json", "model.safetensors", "model.safetensors.index.json", "model.gguf"},
      [&](const char* name) { return fs::exists(folder / name, ignored); });
}

std::vector<fs::path> model_files(const fs::path& folder) {
  constexpr const char* kPatterns[] = {
      "model.safetensors",
      "model.safetensors.index.json",
      "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors",
      "quantization_config.json",
      "quantize_config.json",
      "model.gguf"};
  if (!holds_model(folder)) return {};
  std::vector<fs::path> names = TokenizerFiles::files_in(folder);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    const auto matches = [&](const char* pattern) {
      return fnmatch(pattern, name.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(kPatterns, matches) && !entry.is_directory()) names.push_back(name);
  }
  return names;
}

}  // namespace switchyard::models
