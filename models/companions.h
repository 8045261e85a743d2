#pragma once

#include <map>

#include "base/files.h"
#include "data/chat_template.h"
#include "data/vocabulary.h"
#include "models/config.h"

namespace switchyard::models {

// The tokeniser and generation files of a folder, which are carried from input to output as they
// are.
class Companions {
 public:
  Companions() = default;
  explicit Companions(const fs::path& folder);

  // Each replaces every tokeniser file.
  void use_tokenizer(const fs::path& file_or_folder);
  void use_byte_tokenizer(bool with_end_token);

  // Takes the value of `data.chat_template`; see data::declared_chat_template(). It replaces the
  // folder's template, in what write() writes too. Call it after choosing the tokeniser.
  void use_chat_template(const Json& declared);

  nlohmann::json generation_config() const;  // Empty if there is none.
  void forget_generation_config();

  bool has_tokenizer() const;
  bool has_same_tokenizer(const Companions& other) const;
  // Rejects a tokeniser that gives the ids of a trained model other meanings. `own` are the files
  // of that model's folder, and `config` its config.json.
  void require_fit_with_weights(const Companions& own, const nlohmann::json& config) const;
  const data::Tokenizer& tokenizer() const;  // Read on first use; rejected if there is none.
  // The tokeniser's own end token, for a model whose config names none.
  std::optional<int32_t> end_token() const;
  // Checks, on first use, that the tokeniser fits the model. Refers to this object.
  data::Vocabulary vocabulary(const ModelConfig& config) const;
  data::Vocabulary vocabulary(int64_t size, std::optional<int32_t> end_token) const;

  std::optional<std::string> file(const std::string& name) const;
  // tokenizer_config.json, over special_tokens_map.json.
  nlohmann::json tokenizer_settings() const;
  std::optional<std::string> chat_template_text() const;  // The default one, wherever it is kept.

  void write(const fs::path& folder) const;
  // The names of the files in `folder` that would be read as such.
  static std::vector<fs::path> files_in(const fs::path& folder);

 private:
  void read(const fs::path& folder, std::span<const char* const> names);
  void read_tokenizer_files(const fs::path& folder);
  void forget_tokenizer();
  const data::ChatTemplate& chat_template() const;

  fs::path origin_;
  std::string chat_template_origin_;  // If it is not the folder's.
  std::map<std::string, std::string> files_;
  mutable std::optional<data::Tokenizer> tokenizer_;
  mutable std::optional<data::ChatTemplate> chat_template_;
};

// A tokenizer.json or its folder as it is, or the folder of a hub id. `key` names the option.
fs::path find_tokenizer(const std::string& name, std::string_view key);

}  // namespace switchyard::models
