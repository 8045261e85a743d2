// A model's chat format: the Jinja template that transformers' apply_chat_template renders.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/json.h"

namespace switchyard::data {

// Immutable, so threads can share one.
class ChatTemplate {
 public:
  // `settings` is tokenizer_config.json, whose special tokens the template may use. `source` names
  // the template in errors.
  ChatTemplate(std::string_view jinja, const nlohmann::json& settings, const std::string& source);

  uint64_t fingerprint() const { return fingerprint_; }

 private:
  uint64_t fingerprint_;
};

// The Jinja text for the value of `data.chat_template`. That is either {file: PATH}, or for each
// role how its turns are written, as in {user: "Q: {content}\n", assistant: "A: {content}</s>"}.
std::string declared_chat_template(const Json& declared);

}  // namespace switchyard::data
