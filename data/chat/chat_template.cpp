#include "data/chat/chat_template.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "data/chat/chat_answers.h"

namespace switchyard::data {
namespace {

// Raise it when the same template and record come to give other text or answers.
constexpr uint64_t kRenderingVersion = 5;

}  // namespace

class ChatTemplate::Format {
 public:
  Format(std::string_view jinja, const nlohmann::json& settings, std::string source)
      : program_(jinja, settings, std::move(source)), style_(ChatStyle::of(program_)) {}

  const ChatProgram& program() const { return program_; }
  const ChatStyle& style() const { return style_; }

  // Works from the end of the conversation towards its start.
  std::vector<RenderedChat> render(Conversation conversation, size_t first_answer) const {
    require(!style_.last_marker.empty(),
            "{} has no end marker inside the assistant's turn, so the model could not learn to "
            "stop; in data.chat_template give role markers, or a copy that writes one after the "
            "content (inside any {{% generation %}} block)",
            program_.source());
    conversation = style_.adapt(std::move(conversation));
    rename_developer(conversation);
    std::vector<RenderedChat> chats;
    while (true) {
      auto [chat, left] = render_end(conversation, first_answer);
      if (!chat.answers.empty() || (left == 0 && chats.empty())) chats.push_back(std::move(chat));
      if (left == 0) break;
      conversation = conversation.first(left);
    }
    std::ranges::reverse(chats);
    return chats;
  }

  std::string prompt(const Conversation& conversation) const {
    Rendering rendering = program_.run(style_.adapt(conversation), ChatProgram::Mode::kLivePrompt);
    for (const Rendering::Fault& fault : rendering.faults) {
      if (!fault.is_reasoning) refuse(fault);
    }
    return std::move(rendering.text);
  }

 private:
  struct Ending {
    RenderedChat chat;
    size_t left;  // So many messages at the start have answers that need a text of their own.
  };

  [[noreturn]] void refuse(const Rendering::Fault& fault) const {
    reject(
        "{} {} {}, at {:?}; remove that from the record, or set data.chat_template to a template "
        "that writes it{}",
        program_.source(), fault.is_doubled ? "repeats" : "leaves out", fault.part, fault.excerpt,
        fault.is_doubled ? " once" : ", such as chatml");
  }

  // As servers do, for a template that knows only the role's older name.
  void rename_developer(Conversation& conversation) const {
    for (size_t i = 0; i < conversation.size(); ++i) {
      if (!conversation.has_role(i, "developer")) continue;
      const std::optional<Rendering> rendering = program_.try_run(conversation);
      if (!rendering || rendering->has_fault_in(i)) conversation.messages[i]["role"] = "system";
    }
  }

  Ending render_end(const Conversation& given, size_t first_answer) const {
    const Conversation* conversation = &given;
    std::optional<Conversation> changed;
    Rendering rendering = program_.run(given);
    size_t left = 0;
    if (const auto question = question_that_takes_system(given, rendering)) {
      conversation = &changed.emplace(with_system_in(given, *question));
      rendering = program_.run(*conversation);
      left = *question > 1 ? *question : 0;
    }
    const size_t last = given.size() - 1;
    const auto is_context = [&](size_t index) {
      return index < first_answer || given.is_muted(index);
    };
    std::string last_answer;
    if (!is_context(last) && loses_last_reasoning(*conversation, rendering)) {
      Conversation asked = conversation->first(last);
      rendering = program_.run(asked, ChatProgram::Mode::kPrompt);
      last_answer = answer_after(rendering.text, given.messages[last]);
      conversation = &changed.emplace(std::move(asked));
    }
    for (const Rendering::Fault& fault : rendering.faults) {
      if (!fault.message || fault.is_doubled || !given.is_answer(*fault.message)) refuse(fault);
      // A server does not show the model that reasoning either.
      if (fault.is_reasoning && is_context(*fault.message)) continue;
      if (*fault.message == last) refuse(fault);
      left = std::max(left, *fault.message + 1);
    }
    RenderedChat chat = find_answers(program_, style_, *conversation, std::move(rendering),
                                     std::max(first_answer, left));
    if (!last_answer.empty()) {
      chat.answers.push_back({chat.text.size(), chat.text.size() + last_answer.size()});
      chat.text += last_answer;
    }
    return {std::move(chat), left};
  }

  static Conversation with_system_in(Conversation conversation, size_t question) {
    Json& system = conversation.messages[0]["content"];
    Json& content = conversation.messages[question]["content"];
    content = system.get<std::string>() + "\n\n" + content.get<std::string>();
    system = "";
    return conversation;
  }

  // Some of Mistral's templates write the system message into the last question, and only while
  // that is unanswered. Moving it there is right if it gives the prompt that a server would.
  std::optional<size_t> question_that_takes_system(const Conversation& conversation,
                                                   const Rendering& rendering) const {
    if (!conversation.has_role(0, "system") || !rendering.has_fault_in(0) || style_.needs_parts)
      return std::nullopt;
    size_t question = conversation.size() - 1;
    while (question > 0 && !conversation.has_role(question, "user")) --question;
    if (question == 0 || conversation.has_calls(0) || conversation.has_calls(question))
      return std::nullopt;
    const auto prompt =
        program_.try_run(conversation.first(question + 1), ChatProgram::Mode::kPrompt);
    const auto moved = program_.try_run(with_system_in(conversation, question));
    const bool agrees =
        prompt && moved && !prompt->has_fault_in(0) && moved->text.starts_with(prompt->text);
    return agrees ? std::optional(question) : std::nullopt;
  }

  // DeepSeek-R1's template is made for prompts only: it strips the reasoning of every answer.
  bool loses_last_reasoning(const Conversation& conversation, const Rendering& rendering) const {
    const size_t last = conversation.size() - 1;
    const auto is_other = [&](const Rendering::Fault& fault) {
      return fault.message == last && (!fault.is_reasoning || fault.is_doubled);
    };
    return last > 0 && conversation.is_answer(last) && !conversation.has_calls(last) &&
           !style_.needs_parts && program_.mentions(kEndThink) && rendering.has_fault_in(last) &&
           std::ranges::none_of(rendering.faults, is_other);
  }

  // What a model that reasons would generate after `prompt`.
  std::string answer_after(std::string_view prompt, const Json& message) const {
    std::string answer = message["content"];
    if (const std::string reasoning = message.value(kReasoning, ""); !reasoning.empty()) {
      const std::string_view gap = style_.thinks_inline ? "" : "\n";
      answer = fmt::format("{1}{0}{2}{0}{3}{0}{0}{4}", gap, kThink, reasoning, kEndThink, answer);
    }
    const std::string_view cue = jinja::strip(prompt, false, true);
    require(
        !cue.ends_with(kEndThink),
        "{} leaves out the reasoning of an answer, since its prompt turns thinking off; turn it "
        "on in the record's chat_template_kwargs, or remove the reasoning",
        program_.source());
    std::string_view rest = answer;
    if (const auto start = jinja::strip(rest, true, false);
        cue.ends_with(kThink) && start.starts_with(kThink))
      rest = jinja::strip(start.substr(kThink.size()), /*left=*/cue.size() < prompt.size(), false);
    return std::string(rest) + style_.last_marker;
  }

  ChatProgram program_;
  ChatStyle style_;
};

ChatTemplate::ChatTemplate(std::string_view jinja, const nlohmann::json& settings,
                           const std::string& source, const std::optional<std::string>& for_tools)
    : format_(std::make_shared<Format>(jinja, settings, source)),
      fingerprint_(format_->program().fingerprint(kRenderingVersion)) {
  if (!for_tools) return;
  try {
    tool_format_ =
        std::make_shared<Format>(*for_tools, settings, "the tool_use version of " + source);
    fingerprint_ = tool_format_->program().fingerprint(fingerprint_);
  } catch (const InputError& error) {
    tool_error_ = error.what();
    fingerprint_ = hash_bytes(*for_tools, fingerprint_);
  }
}

std::vector<RenderedChat> ChatTemplate::render(const Json& messages, const Json& tools,
                                               size_t first_answer, const Json& kwargs) const {
  Conversation conversation(messages, tools, kwargs);
  const bool has_tools = !conversation.tools.is_null();
  require(!has_tools || tool_error_.empty(), "{}", tool_error_);
  return (has_tools && tool_format_ ? tool_format_ : format_)
      ->render(std::move(conversation), first_answer);
}

std::string ChatTemplate::prompt(const Json& messages) const {
  return format_->prompt(Conversation(messages));
}

const std::string& ChatTemplate::end_marker() const { return format_->style().last_marker; }

std::vector<std::string> ChatTemplate::stop_markers() const {
  std::vector<std::string> markers;
  for (const auto& format : {format_, tool_format_}) {
    if (!format) continue;
    const ChatStyle& style = format->style();
    for (const std::string& marker : style.end_markers()) {
      const bool continues = style.inner_marker_continues && marker == style.inner_marker &&
                             marker != style.last_marker;
      if (!continues && std::ranges::count(markers, marker) == 0) markers.push_back(marker);
    }
  }
  return markers;
}

}  // namespace switchyard::data
