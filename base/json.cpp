#include "base/json.h"

#include "base/error.h"
#include "base/text.h"

namespace switchyard {

nlohmann::json parse_json_object(std::string_view text, const std::string& source) {
  // Copying and printing recurse, so depth must be bounded before either happens.
  static constexpr int kMaxDepth = 64;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      i += text[i] == '\\';
      continue;
    }
    depth += (text[i] == '[' || text[i] == '{') - (text[i] == ']' || text[i] == '}');
    if (depth > kMaxDepth) reject("{} is nested more than {} deep", source, kMaxDepth);
  }
  try {
    nlohmann::json value = nlohmann::json::parse(text);
    require(value.is_object(), "{} must hold a JSON object", source);
    return value;
  } catch (const nlohmann::json::exception& error) {
    const std::string cause = error.what();
    reject("{} is not valid JSON:{}", source, repair_utf8(cause.substr(cause.find(']') + 1, 200)));
  }
}

nlohmann::json read_json_object(const fs::path& path) {
  return parse_json_object(read_text(path), path.string());
}

void write_json(const fs::path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

const nlohmann::json& member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json absent;
  return object.contains(key) ? object[key] : absent;
}

}  // namespace switchyard
