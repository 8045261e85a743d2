// The habits of a chat template, which are learned by rendering made-up conversations.
#pragma once

#include "data/chat/chat_program.h"

namespace switchyard::data {

struct ChatStyle {
  // Rejects a template that cannot write a plain conversation.
  static ChatStyle of(const ChatProgram& program);

  // The conversation in the forms that the template takes, less the markers that it writes itself.
  Conversation adapt(Conversation conversation) const;
  // The token of the template's that starts `text`, such as <|user|>, or nothing.
  std::string_view leading_marker(std::string_view text) const;
  std::vector<std::string> end_markers() const;  // Those of the three below that there are.

  // What it takes.
  bool needs_tool_list = false;  // It fails if tools is none.
  bool needs_parts = false;      // Content must be [{type: text, text: ...}].
  bool takes_text_arguments = false;
  bool takes_object_arguments = true;
  std::optional<Json> content_beside_calls;  // What stands for no content, if anything must.

  // What it writes around an answer.
  std::string begin_token;  // Empty unless a conversation starts with it.
  std::string eos_token;
  std::string header;
  std::string separator;     // Follows the end marker.
  std::string last_marker;   // Ends the last answer. It is empty if nothing does.
  std::string inner_marker;  // Ends the others.
  std::string call_marker;   // Ends an answer that calls tools.
  // As in GLM's, the end marker is not in the answer's turn, but is the token that follows it.
  bool ends_with_next_token = false;
  // As in Kimi's, no line breaks set the reasoning off from its tags.
  bool thinks_inline = false;
  // As GPT-OSS's <|end|>, which also closes its reasoning.
  bool inner_marker_continues = false;
};

// The start of `text` that `prompt` has too, but not the half of a tag in which they differ.
std::string_view start_within(std::string_view text, std::string_view prompt);
// An end marker does not include the line break that sets the next turn off, unless that is all.
std::string_view end_marker_in(std::string_view footer);

}  // namespace switchyard::data
