#include "models/config_reader.h"

#include <cmath>

#include "base/error.h"

namespace switchyard::models {
namespace {

using nlohmann::json;

bool is_whole(const json& value, int64_t low, int64_t high) {
  return value.is_number() && value >= low && value <= high &&
         value == std::trunc(value.get<double>());
}

}  // namespace

json& ConfigReader::at(const std::string& key, const json& fallback) {
  keys_.push_back(key);
  if (json_[key].is_null()) json_[key] = fallback;
  return json_[key];
}

json ConfigReader::peek(const std::string& key) {
  keys_.push_back(key);
  return json_.value(key, json());
}

void ConfigReader::write(const std::string& key, json value) { json_[key] = std::move(value); }

int64_t ConfigReader::whole(const std::string& key, int64_t fallback, int64_t low, int64_t high) {
  json& value = at(key, fallback);
  require(is_whole(value, low, high), "{}{} must be a whole number from {} to {}, not {}", prefix_,
          key, low, high, value.dump());
  return value = value.get<int64_t>();
}

int64_t ConfigReader::size(const std::string& key, int64_t fallback, int64_t limit) {
  return whole(key, fallback, 1, limit);
}

int64_t ConfigReader::count(const std::string& key, int64_t fallback, int64_t limit) {
  return whole(key, fallback, 0, limit);
}

double ConfigReader::real(const std::string& key, double fallback) {
  json& value = at(key, fallback);
  require(value.is_number() && value >= 0, "{}{} must be a number, at least 0, not {}", prefix_,
          key, value.dump());
  return value = value.get<double>();
}

double ConfigReader::positive(const std::string& key, double fallback) {
  const double value = real(key, fallback);
  require(value > 0, "{}{} must be above 0", prefix_, key);
  return value;
}

bool ConfigReader::flag(const std::string& key, bool fallback) {
  const json& value = at(key, fallback);
  require(value.is_boolean(), "{}{} must be true or false, not {}", prefix_, key, value.dump());
  return value;
}

std::optional<int64_t> ConfigReader::optional_size(const std::string& key,
                                                   std::optional<int64_t> fallback) {
  if (fallback && !json_.contains(key)) json_[key] = *fallback;
  if (peek(key).is_null()) return std::nullopt;
  return size(key, 0, INT32_MAX);
}

std::optional<double> ConfigReader::optional_real(const std::string& key) {
  if (peek(key).is_null()) return std::nullopt;
  return real(key, 0);
}

std::vector<int64_t> ConfigReader::indices(const std::string& key, const char* limit_key,
                                           int64_t limit) {
  const json& value = at(key, nullptr);
  std::vector<int64_t> all;
  for (const json& index : value) {  // A number iterates as itself.
    require(!value.is_object() && is_whole(index, 0, limit - 1),
            "{}{} = {} must hold whole numbers below {} = {}", prefix_, key, value.dump(),
            limit_key, limit);
    all.push_back(index);
  }
  return all;
}

void ConfigReader::only(const std::string& key, const json& supported) {
  at(key, supported);
  only_if_given(key, supported);
}

void ConfigReader::only_if_given(const std::string& key, const json& supported) {
  const json value = peek(key);
  require(value.is_null() || value == supported, "{}{} = {} is not supported; only {} is", prefix_,
          key, value.dump(), supported.dump());
  if (has(key)) json_[key] = supported;  // transformers tells 0 from 0.0.
}

void ConfigReader::pass_on(std::initializer_list<const char*> keys) {
  keys_.insert(keys_.end(), keys.begin(), keys.end());
}

void ConfigReader::also_spelt(const std::string& key, const std::string& alias) {
  const json other = peek(alias);
  if (other.is_null()) {
    if (alias != key) json_.erase(alias);
    return;
  }
  require(at(key, other) == other, "{0}{1} and {0}{2} are one setting, but differ", prefix_, key,
          alias);
}

}  // namespace switchyard::models
