// What tokenizer_config.json changes in a tokenizer.json.
#pragma once

#include <map>

#include "base/json.h"
#include "data/tokenizer/tokenizer.h"

namespace switchyard::data {

// The entries of `added_tokens_decoder`, by id. Each has a content, and its flags are booleans.
std::map<int32_t, nlohmann::json> listed_tokens(const nlohmann::json& settings,
                                                const std::string& source);

// Many tuned Qwen3.5 models were saved with Qwen2's pattern in their tokenizer.json, and
// transformers reads them with Qwen3.5's. Returns `text` with that pattern if `settings` name it.
std::string with_configured_pattern(std::string_view text, const nlohmann::json& settings);

// The tokeniser of `given` with that pattern and with the listed tokens, as transformers merges
// them. Rejects a token that would not get the id it is listed under. The sources name the two
// files in errors.
Tokenizer configured_tokenizer(std::string_view given, const std::string& source,
                               const nlohmann::json& settings, const std::string& settings_source);

// Adds `tokens`, as special ones, to that tokeniser, which must be sound. Both files are changed.
void add_special_tokens(std::span<const std::string> tokens, std::string& text,
                        nlohmann::json& settings);

}  // namespace switchyard::data
