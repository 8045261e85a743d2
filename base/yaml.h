// YAML, read strictly and with its line numbers, and written plainly.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"

namespace switchyard {

struct YamlNode {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string where;  // "job.yaml:12", or "command line"
  std::string key;    // Set on a map's children.
  std::string text;   // A scalar as typed.
  bool quoted = false;
  std::vector<YamlNode> children;

  std::optional<bool> as_bool() const;
  std::optional<int64_t> as_int() const;    // 1000, 1_000 or 1e3
  std::optional<double> as_double() const;  // Finite values only.
  Json to_json() const;
  std::string describe() const;  // For messages: the text, or "a list".
};

// Both reject bad syntax, repeated keys, several documents, and sizes that no job needs.
YamlNode read_yaml(const fs::path& path);
YamlNode parse_yaml_flag(const std::string& text);

std::string to_yaml(const Json& value);

}  // namespace switchyard
