// Kimi's tokeniser, which is published as a tiktoken.model and a Python module with its pattern.
#pragma once

#include "base/json.h"

namespace switchyard::data {

// The pattern that cuts Kimi's text into words.
std::string kimi_pattern();

// Whether the text of a Python module spells out each alternative of kimi_pattern().
bool has_kimi_pattern(std::string_view module);

// The tokenizer.json that gives the ids of the tiktoken.model `ranks`, with Kimi's pattern and the
// `added_tokens_decoder` of `settings`. The sources name the two files in errors.
std::string kimi_tokenizer_json(std::string_view ranks, const std::string& source,
                                const nlohmann::json& settings, const std::string& settings_source);

}  // namespace switchyard::data
