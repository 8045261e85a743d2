#pragma once

#include <cmath>

#include "base/error.h"
#include "models/config.h"

namespace switchyard::models {

// Typed access to a config.json, for the families. Each getter writes back the value that it
// settled on, so the saved file says all that the model used. A null means the default.
class ConfigReader {
 public:
  explicit ConfigReader(nlohmann::json& json) : json_(json) {}

  const std::vector<std::string>& keys_read() const { return keys_; }

  int64_t size(const std::string& key, int64_t fallback, int64_t limit = 1 << 24) {
    nlohmann::json& value = at(key, fallback);
    require(is_whole(value, 1, limit), "{} must be a whole number from 1 to {}, not {}", key, limit,
            value.dump());
    return value = value.get<int64_t>();
  }

  double real(const std::string& key, double fallback) {
    nlohmann::json& value = at(key, fallback);
    require(value.is_number() && value >= 0, "{} must be a number, at least 0, not {}", key,
            value.dump());
    return value = value.get<double>();
  }

  bool flag(const std::string& key, bool fallback) {
    const nlohmann::json& value = at(key, fallback);
    require(value.is_boolean(), "{} must be true or false, not {}", key, value.dump());
    return value;
  }

  // One id, a list of them, or none.
  std::vector<int64_t> tokens(const std::string& key, int64_t vocab_size) {
    const nlohmann::json& value = at(key, nullptr);
    std::vector<int64_t> ids;
    for (const nlohmann::json& id : value) {  // A number iterates as itself.
      require(is_whole(id, 0, vocab_size - 1), "{} = {} is not a token id below vocab_size = {}",
              key, value.dump(), vocab_size);
      ids.push_back(id);
    }
    return ids;
  }

  // A setting of which we implement one value.
  void only(const std::string& key, const nlohmann::json& supported) {
    const nlohmann::json& value = at(key, supported);
    require(value == supported, "{} = {} is not supported yet; only {} is", key, value.dump(),
            supported.dump());
  }

  // Keys that do not affect what the model computes, given the settings that we accept.
  void pass_on(std::initializer_list<const char*> keys) {
    keys_.insert(keys_.end(), keys.begin(), keys.end());
  }

  // transformers 5 keeps the base in rope_parameters; transformers 4 beside rope_scaling.
  double rope_theta(double fallback) {
    for (const char* key : {"rope_parameters", "rope_scaling"}) {
      keys_.emplace_back(key);
      const nlohmann::json rope = json_.value(key, nlohmann::json());
      require(rope.is_null() || rope.is_object(), "{} must be a section, not {}", key, rope.dump());
      for (const auto& [name, value] : rope.items()) {
        const bool plain = (name == "rope_type" || name == "type") && value == "default";
        require(plain || name == "rope_theta", "{}.{} = {} is not supported yet", key, name,
                value.dump());
        if (name == "rope_theta") json_["rope_theta"] = value;
      }
    }
    const double theta = real("rope_theta", fallback);
    require(theta > 0, "rope_theta must be above 0");
    return theta;
  }

  // Reads `key`, which may also be spelt `alias`.
  void also_spelt(const std::string& key, const std::string& alias) {
    keys_.push_back(alias);
    if (!json_.contains(alias)) return;
    require(json_.value(key, json_[alias]) == json_[alias], "{} and {} are one setting, but differ",
            key, alias);
    json_[key] = json_[alias];
  }

 private:
  static bool is_whole(const nlohmann::json& value, int64_t low, int64_t high) {
    return value.is_number() && value >= low && value <= high &&
           value == std::trunc(value.get<double>());
  }

  nlohmann::json& at(const std::string& key, const nlohmann::json& fallback) {
    keys_.push_back(key);
    if (json_[key].is_null()) json_[key] = fallback;
    return json_[key];
  }

  nlohmann::json& json_;
  std::vector<std::string> keys_;
};

// The families.
ModelConfig read_qwen3_moe(ConfigReader& file);

}  // namespace switchyard::models
