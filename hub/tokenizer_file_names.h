// The files of a model's folder that make up its tokeniser and its processor of images, video and
// sound: all are downloaded, and exported again.
#pragma once

#include <string_view>

namespace switchyard::hub {

inline constexpr const char* kTokenizer = "tokenizer.json";
inline constexpr const char* kTokenizerSettings = "tokenizer_config.json";
inline constexpr const char* kSpecialTokens = "special_tokens_map.json";
inline constexpr const char* kTiktokenRanks = "tiktoken.model";
inline constexpr const char* kChatTemplate = "chat_template.jinja";
inline constexpr const char* kOldChatTemplate = "chat_template.json";
inline constexpr const char* kMoreChatTemplates = "additional_chat_templates";  // A folder.

// tokenizer.json makes a snapshot usable, so it is downloaded last.
inline constexpr const char* kTokenizerFiles[] = {
    kTokenizerSettings, kSpecialTokens, "added_tokens.json", "vocab.json",     "merges.txt",
    "tokenizer.model",  kTiktokenRanks, kChatTemplate,       kOldChatTemplate, kTokenizer};

inline constexpr const char* kProcessorFiles[] = {
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"};

// The Python module of a tokeniser that transformers does not know. It is copied, and never run.
inline bool is_tokenizer_code(std::string_view name) {
  return name.starts_with("tokenization_") && name.ends_with(".py");
}

}  // namespace switchyard::hub
