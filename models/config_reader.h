#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace switchyard::models {

// Typed access to a config.json, for families and routers. A bad value is rejected by its key. Each
// getter writes back the value that it settled on, so the saved file says all that the model used.
// A null means the default, except to the optional getters.
class ConfigReader {
 public:
  // `prefix` comes before the keys in messages.
  explicit ConfigReader(nlohmann::json& json, std::string prefix = "")
      : json_(json), prefix_(std::move(prefix)) {}

  const std::vector<std::string>& keys_read() const { return keys_; }

  int64_t size(const std::string& key, int64_t fallback, int64_t limit = 1 << 24);
  int64_t count(const std::string& key, int64_t fallback, int64_t limit = 1 << 24);  // Also 0.
  double real(const std::string& key, double fallback);
  double positive(const std::string& key, double fallback);
  bool flag(const std::string& key, bool fallback);
  // Only a missing key takes the fallback.
  std::optional<int64_t> optional_size(const std::string& key, std::optional<int64_t> fallback);
  std::optional<double> optional_real(const std::string& key);
  // One number, a list of them, or none, each below `limit`, which is the value of `limit_key`.
  std::vector<int64_t> indices(const std::string& key, const char* limit_key, int64_t limit);

  const nlohmann::json& all() const { return json_; }
  bool has(const std::string& key) const { return json_.contains(key); }
  // The value as it is, or null.
  nlohmann::json peek(const std::string& key);
  void write(const std::string& key, nlohmann::json value);
  void erase(const std::string& key) { json_.erase(key); }

  // A setting of which we implement one value.
  void only(const std::string& key, const nlohmann::json& supported);
  // The same for a key that the family's files need not have.
  void only_if_given(const std::string& key, const nlohmann::json& supported);
  // Keys that do not affect what the model computes, given the settings that we accept.
  void pass_on(std::initializer_list<const char*> keys);
  // Reads `key`, which may also be spelt `alias`.
  void also_spelt(const std::string& key, const std::string& alias);

 private:
  nlohmann::json& at(const std::string& key, const nlohmann::json& fallback);
  int64_t whole(const std::string& key, int64_t fallback, int64_t low, int64_t high);

  nlohmann::json& json_;
  std::string prefix_;
  std::vector<std::string> keys_;
};

}  // namespace switchyard::models
