#include "data/tokenizer/tokenizer_config.h"

#include <charconv>

#include "base/error.h"
#include "data/tokenizer/tokenizer_pipeline.h"

namespace switchyard::data {
namespace {

using nlohmann::json;

constexpr const char* kAdded = "added_tokens";
constexpr const char* kListed = "added_tokens_decoder";
// A token that both files list takes these from the settings.
constexpr const char* kMatchingFlags[] = {"single_word", "lstrip", "rstrip"};

// Qwen3.5's pattern differs from Qwen2's only in that combining marks count as letters.
std::string qwen_pattern(bool with_marks) {
  return fmt::format(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{}+|\p{{N}})"
                     R"(| ?[^\s{}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     with_marks ? R"([\p{L}\p{M}])" : R"(\p{L})",
                     with_marks ? R"(\p{L}\p{M})" : R"(\p{L})");
}

// Spares building the vocabulary and the merges a second time.
json added_tokens_in(std::string_view text) {
  const json file = json::parse(text, [](int depth, json::parse_event_t event, const json& key) {
    return depth != 1 || event != json::parse_event_t::key || key == kAdded;
  });
  return file.value(kAdded, json());
}

json merged(json added, const std::map<int32_t, json>& listed) {
  std::map<std::string, size_t> places;
  for (size_t i = 0; i < added.size(); ++i) places[added[i]["content"]] = i;
  for (const auto& [id, token] : listed) {
    const auto [place, is_new] = places.try_emplace(token["content"], added.size());
    if (is_new) {
      added.push_back(token);
      added.back()["id"] = id;
    }
    json& entry = added[place->second];
    for (const char* flag : kMatchingFlags) {
      if (entry.value(flag, false) != token.value(flag, false))
        entry[flag] = token.value(flag, false);
    }
  }
  return added;
}

}  // namespace

std::map<int32_t, json> listed_tokens(const json& settings, const std::string& source) {
  const json listed = settings.value(kListed, json());
  std::map<int32_t, json> tokens;
  for (const auto& [key, token] : listed.items()) {
    int32_t id = -1;
    const char* end = key.data() + key.size();
    require(std::from_chars(key.data(), end, id).ptr == end && id >= 0 &&
                token.contains("content") && token["content"].is_string(),
            "{}: the entry {:?} of added_tokens_decoder must be an id with a content", source, key);
    for (const char* flag : {"single_word", "lstrip", "rstrip", "normalized", "special"}) {
      require(token.value(flag, json(false)).is_boolean(),
              "{}: {} must be true or false in the entry {} of added_tokens_decoder", source, flag,
              id);
    }
    if (!token["content"].get_ref<const std::string&>().empty()) tokens[id] = token;
  }
  return tokens;
}

std::string with_configured_pattern(std::string_view text, const json& settings) {
  const std::string pattern = qwen_pattern(/*with_marks=*/true);
  if (member(settings, "tokenizer_class") != "Qwen3_5Tokenizer" &&
      member(settings, "pretokenize_regex") != pattern)
    return std::string(text);
  return Replace{json(qwen_pattern(/*with_marks=*/false)).dump(), json(pattern).dump()}(text);
}

Tokenizer configured_tokenizer(std::string_view given, const std::string& source,
                               const json& settings, const std::string& settings_source) {
  const std::string text = with_configured_pattern(given, settings);
  Tokenizer tokenizer(text, source);  // From here on, `text` is known to be sound.
  const std::map<int32_t, json> listed = listed_tokens(settings, settings_source);
  if (listed.empty()) return tokenizer;
  const json own = added_tokens_in(text);
  if (json all = merged(own, listed); all != own) {
    json file = parse_json_object(text, source);
    file[kAdded] = std::move(all);
    tokenizer = Tokenizer(file.dump(), fmt::format("{} with {}", source, settings_source));
  }
  for (const auto& [id, token] : listed) {
    const auto& content = token["content"].get_ref<const std::string&>();
    const int32_t given = tokenizer.find_added(content).value_or(-1);
    require(given == id,
            "{}: added_tokens_decoder lists {:?} as token {}, but with {} it is token {}; correct "
            "or remove that entry",
            settings_source, content, id, source, given);
  }
  return tokenizer;
}

void add_special_tokens(std::span<const std::string> tokens, std::string& text, json& settings) {
  json file = json::parse(text);
  json& added = file[kAdded];
  added = merged(added, listed_tokens(settings, kListed));
  for (const std::string& token : tokens)
    added.push_back({{"id", 0}, {"content", token}, {"special", true}});
  // A reader numbers the tokens itself, and the files must agree with it.
  const Tokenizer tokenizer(file.dump(), "the tokeniser with the chat template's markers");
  for (json& entry : added) {
    const std::string content = entry["content"];
    const std::optional<int32_t> id = tokenizer.find_added(content);
    if (!id) continue;
    // The `tokenizers` library insists on every flag.
    entry.emplace("special", false);
    entry.emplace("normalized", entry["special"] == false);
    for (const char* flag : kMatchingFlags) entry.emplace(flag, false);
    entry.erase("id");
    if (settings.contains(kListed)) settings[kListed].emplace(std::to_string(*id), entry);
    entry["id"] = *id;
  }
  text = file.dump();
}

}  // namespace switchyard::data
