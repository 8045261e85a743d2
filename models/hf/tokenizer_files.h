#pragma once

#include <map>

#include "base/files.h"
#include "data/chat/chat_template.h"
#include "data/vocabulary.h"
#include "models/config.h"

namespace switchyard::models {

// The tokeniser and generation files of a folder, which are carried from input to output as they
// are, but for what a job changes through the methods below.
class TokenizerFiles {
 public:
  TokenizerFiles() = default;
  explicit TokenizerFiles(const fs::path& folder);

  // Each replaces every tokeniser file.
  void use_tokenizer(const fs::path& file_or_folder);
  void use_byte_tokenizer(bool with_end_token);

  // Takes the value of `data.chat_template`: {name: ...}, {file: ...} or role markers. It replaces
  // the folder's template, in what write() writes too. A built-in template, or another model's,
  // brings the special tokens that it needs. Call it after choosing the tokeniser.
  void use_chat_template(const Json& declared);
  void copy_chat_templates(const TokenizerFiles& other);

  nlohmann::json generation_config() const;  // Empty if there is none.
  void forget_generation_config();
  // Where generation ends in transformers and vLLM, for a model with this config.
  std::vector<int64_t> stop_tokens(const ModelConfig& config) const;
  void add_stop_tokens(std::span<const int64_t> ids, const ModelConfig& config);

  bool has_tokenizer() const;
  bool has_same_tokenizer(const TokenizerFiles& other) const;
  // Rejects a tokeniser that gives the ids of a trained model other meanings. `own` are the files
  // of that model's folder, and `config` its config.json.
  void require_fit_with_weights(const TokenizerFiles& own, const nlohmann::json& config) const;
  const data::Tokenizer& tokenizer() const;  // Read on first use; rejected if there is none.
  // The tokeniser's own end token, for a model whose config names none.
  std::optional<int32_t> end_token() const;
  // Checks, on first use, that the tokeniser fits the model. Refers to this object.
  data::Vocabulary vocabulary(const ModelConfig& config) const;
  data::Vocabulary vocabulary(int64_t size, std::optional<int32_t> end_token) const;

  std::optional<std::string> file(const std::string& name) const;
  // tokenizer_config.json, over special_tokens_map.json.
  nlohmann::json tokenizer_settings() const;
  // Wherever it is kept. Some models have a second one, named tool_use.
  std::optional<std::string> chat_template_text(const std::string& name = "default") const;
  const data::ChatTemplate& chat_template() const;  // Read on first use; rejected if there is none.
  // Whether a vocabulary() was asked for the template, as it is by a corpus that holds chat.
  bool has_served_chat() const { return has_served_chat_; }

  void write(const fs::path& folder) const;
  // The names of the files in `folder` that would be read as such.
  static std::vector<fs::path> files_in(const fs::path& folder);
  // Gemma 3's models of text alone share the tokeniser of the others. Their vocabulary() reads that
  // token's text as any other.
  bool lacks_only_image_token(int64_t vocab_size) const;

 private:
  const data::Tokenizer& without_image_token() const;
  void read(const fs::path& folder, std::span<const char* const> names);
  void read_tokenizer_files(const fs::path& folder);
  void forget_tokenizer();
  void use_named_chat_template(const std::string& name);
  void set_chat_templates(std::string jinja, std::optional<std::string> for_tools,
                          std::string origin);
  void add_special_tokens(std::vector<std::string> tokens);
  nlohmann::json json_file(const char* name) const;  // Empty if there is none.

  fs::path origin_;
  std::string chat_template_origin_;  // If it is not the folder's.
  std::map<std::string, std::string> files_;
  mutable std::optional<data::Tokenizer> tokenizer_;
  mutable std::optional<data::Tokenizer> text_tokenizer_;
  mutable std::optional<data::ChatTemplate> chat_template_;
  mutable bool has_served_chat_ = false;
};

// A tokenizer.json or its folder as it is, or the folder of a hub id. `key` names the option.
fs::path find_tokenizer(const std::string& name, std::string_view key);

}  // namespace switchyard::models
