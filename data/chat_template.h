// A model's chat format: the Jinja template that transformers' apply_chat_template renders.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace switchyard::data {

struct RenderedChat {
  struct Span {
    size_t begin;
    size_t end;
  };

  std::string text;
  // In order, what the assistant says: its turns without their headers, with their end markers.
  std::vector<Span> answers;
};

// Immutable, so threads can share one.
class ChatTemplate {
 public:
  // `settings` is tokenizer_config.json, whose special tokens the template may use. `source` names
  // the template in errors. Rejects one that fails on a plain conversation.
  ChatTemplate(std::string_view jinja, const nlohmann::json& settings, const std::string& source);

  // Checks the messages. Those before number `first_answer` give no answers.
  RenderedChat render(const Json& messages, const Json& tools = nullptr, size_t first_answer = 0,
                      const Json& kwargs = nullptr) const;
  // The text that the assistant's next turn continues.
  std::string prompt(const Json& messages) const;
  // What follows the content in an answer.
  const std::string& end_marker() const;

  uint64_t fingerprint() const { return fingerprint_; }

 private:
  class Format;

  std::shared_ptr<const Format> format_;
  uint64_t fingerprint_;
};

// The Jinja text for the value of `data.chat_template`. That is either {file: PATH}, or for each
// role how its turns are written, as in {user: "Q: {content}\n", assistant: "A: {content}</s>"}.
// In the second case a conversation starts with `begin`, once.
std::string declared_chat_template(const Json& declared, std::string_view begin = {});

}  // namespace switchyard::data
