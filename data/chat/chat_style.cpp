#include "data/chat/chat_style.h"

#include <algorithm>

#include "base/error.h"
#include "data/tokenizer/unicode.h"

namespace switchyard::data {
namespace {

constexpr const char* kProbeArguments = R"({"probe_key": "Probe value"})";

Json probe_turn(const char* role, const char* content) {
  return {{"role", role}, {"content", content}};
}

Json probe_tools() {
  return Json::parse(R"([{"type": "function", "function": {
      "name": "probe_tool", "description": "Probes.", "parameters": {"type": "object",
      "properties": {"probe_key": {"type": "string", "description": "A key."}},
      "required": ["probe_key"]}}}])");
}

std::string_view common_start(std::string_view a, std::string_view b) {
  size_t size = std::ranges::mismatch(a, b).in1 - a.begin();
  while (size > 0 && size < a.size() && is_continuation(a[size])) --size;
  return a.substr(0, size);
}

// The <...> that `text` ends with, or nothing.
std::string_view trailing_tag(std::string_view text) {
  const size_t at = text.rfind('<');
  return text.ends_with('>') && at != std::string::npos ? text.substr(at) : "";
}

// What the template wrote for message `index`, as far as it shows that. The last may follow its
// loop.
jinja::Span probed_span(const Rendering& rendering, size_t index) {
  const auto& [turn, words] = rendering.places[index];
  jinja::Span marked;
  for (const jinja::Span span : rendering.generations) {
    // An answer may be written in several blocks.
    if (span.begin <= words.begin || span.begin == marked.end || span.begin < words.end)
      marked = {span.begin <= words.begin ? span.begin : marked.begin, span.end};
  }
  if (marked.begin <= words.begin && words.end <= marked.end) return marked;
  if (!turn.empty() || index + 1 < rendering.places.size()) return turn;
  return {words.begin, rendering.text.size()};
}

std::string_view footer_of(const Rendering& rendering, size_t index) {
  const size_t begin = rendering.places[index].words.end;
  const size_t end = std::max(begin, probed_span(rendering, index).end);
  return std::string_view(rendering.text).substr(begin, end - begin);
}

// Whether the first answer goes on after `marker`.
bool is_among_words(const Rendering& rendering, std::string_view marker) {
  const jinja::Span words = rendering.places[1].words;
  return rendering.text.substr(words.begin, words.size()).find(marker) != std::string::npos;
}

class StyleProbe {
 public:
  explicit StyleProbe(const ChatProgram& program) : program_(program) {}

  ChatStyle learn() && {
    style_.eos_token = program_.special_token("eos_token");
    const Rendering plain = learn_plain_form();
    if (const auto begin = program_.special_token("bos_token"); plain.text.starts_with(begin))
      style_.begin_token = begin;
    style_.thinks_inline =
        plain.text.find(std::string(kEndThink) + "Probe answer") != std::string::npos;
    learn_end_markers(plain);
    learn_header(plain);
    learn_call_form();
    learn_call_marker();
    return std::move(style_);
  }

 private:
  Conversation conversation(Json messages) const {
    return style_.adapt(Conversation(std::move(messages), tools_));
  }

  // Nothing unless the template writes every message.
  std::optional<Rendering> render(const Conversation& probe) const {
    std::optional<Rendering> rendering = program_.try_run(probe);
    const auto is_of_message = [](const Rendering::Fault& fault) {
      return fault.message.has_value();
    };
    if (rendering && std::ranges::any_of(rendering->faults, is_of_message)) rendering.reset();
    return rendering;
  }

  Rendering learn_plain_form() {
    const Json one_round = {question_, probe_turn("assistant", "Probe answer")};
    Json two_rounds = one_round;
    two_rounds.push_back(probe_turn("user", "Next"));
    two_rounds.push_back(probe_turn("assistant", "Last"));
    for (const Json& messages : {two_rounds, one_round}) {
      for (const Json& tools : {Json(), Json::array(), probe_tools()}) {
        for (const bool needs_parts : {false, true}) {
          tools_ = tools;
          style_.needs_tool_list = !tools.is_null();
          style_.needs_parts = needs_parts;
          if (auto rendering = render(conversation(messages))) return std::move(*rendering);
        }
      }
    }
    const Rendering::Fault fault = program_.run(Conversation(one_round)).faults.at(0);
    reject("{} {} {}, even in a plain conversation; give another in data.chat_template",
           program_.source(), fault.is_doubled ? "repeats" : "leaves out", fault.part);
  }

  void learn_end_markers(const Rendering& plain) {
    const std::string_view last = footer_of(plain, plain.places.size() - 1);
    const std::string_view inner = probed_span(plain, 1).empty() ? last : footer_of(plain, 1);
    style_.inner_marker = end_marker_in(inner);
    style_.separator = inner.substr(style_.inner_marker.size());
    style_.last_marker = last.empty() ? style_.inner_marker : end_marker_in(last);
    if (style_.last_marker.empty()) {
      const auto marker_after = [&](const Rendering::Place& place) {
        return style_.leading_marker(std::string_view(plain.text).substr(place.words.end));
      };
      style_.inner_marker = marker_after(plain.places[1]);
      style_.last_marker = marker_after(plain.places.back());
      if (style_.last_marker.empty()) style_.last_marker = style_.inner_marker;
      style_.ends_with_next_token = true;
    }
    Json answer = probe_turn("assistant", "Probe answer");
    answer[kReasoning] = "Probe thought";
    if (const auto thought = render(conversation({question_, answer})))
      style_.inner_marker_continues = is_among_words(*thought, style_.inner_marker);
  }

  // The header is what the model is given when it is asked to answer.
  void learn_header(const Rendering& plain) {
    const jinja::Span span = probed_span(plain, 1);
    if (span.empty()) return;
    const std::string before =
        plain.text.substr(span.begin, plain.places[1].words.begin - span.begin);
    const Conversation question = conversation(Json::array({question_}));
    const auto asked = program_.try_run(question, ChatProgram::Mode::kPrompt);
    const auto unasked = program_.try_run(question);
    if (asked && unasked) {
      const size_t cue = common_start(asked->text, unasked->text).size();
      style_.header = start_within(before, std::string_view(asked->text).substr(cue));
    }
    if (style_.header.empty()) style_.header = before.substr(0, before.find_last_not_of(' ') + 1);
  }

  // The ids have nine characters, as Mistral's templates demand.
  Conversation calling(int count) const {
    Json answer = {{"role", "assistant"}};
    for (int i = 0; i < count; ++i) {
      const Json function = {{"name", "probe_tool"}, {"arguments", Json::parse(kProbeArguments)}};
      answer["tool_calls"].push_back(
          {{"id", fmt::format("probe{:04}", i)}, {"type", "function"}, {"function", function}});
    }
    return Conversation({question_, answer}, probe_tools());
  }

  void learn_call_form() {
    for (const std::optional<Json>& content : {std::optional<Json>(), {Json("")}, {Json()}}) {
      ChatStyle style = style_;
      style.content_beside_calls = content;
      Conversation probe = style.adapt(calling(1));
      const std::optional<Rendering> of_object = render(probe);
      probe.messages[1]["tool_calls"][0]["function"]["arguments"] = kProbeArguments;
      const std::optional<Rendering> of_text = render(probe);
      const auto shows = [](const std::optional<Rendering>& rendering, const char* text) {
        return rendering && rendering->text.find(text) != std::string::npos;
      };
      // A template that prints the arguments as they are writes an object in Python's syntax.
      const bool is_printed =
          shows(of_object, "{'probe_key': 'Probe value'}") && shows(of_text, kProbeArguments);
      style.takes_object_arguments = of_object && !is_printed;
      style.takes_text_arguments =
          shows(of_text, kProbeArguments) &&
          (!of_object || is_printed || of_object->text == of_text.value_or(Rendering()).text);
      if (!style.takes_object_arguments && !style.takes_text_arguments) continue;
      style_ = std::move(style);
      return;
    }
    style_.content_beside_calls = Json("");  // It then gets far enough to be refused by name.
  }

  // Two calls tell the end of the answer from the end of a call, but some templates take only one.
  void learn_call_marker() {
    for (const int count : {2, 1}) {
      Conversation probe = calling(count);
      if (style_.ends_with_next_token) probe.messages.push_back(probe_turn("tool", "Probe result"));
      const std::optional<Rendering> rendering = render(style_.adapt(probe));
      if (!rendering) continue;
      const std::string_view rest =
          std::string_view(rendering->text).substr(probed_span(*rendering, 1).end);
      style_.call_marker = style_.ends_with_next_token
                               ? style_.leading_marker(rest)
                               : trailing_tag(end_marker_in(footer_of(*rendering, 1)));
      if (is_among_words(*rendering, style_.call_marker)) style_.call_marker.clear();
      return;
    }
  }

  const ChatProgram& program_;
  const Json question_ = probe_turn("user", "Probe question");
  Json tools_;
  ChatStyle style_;
};

void adapt_arguments(const ChatStyle& style, Json& function, size_t number) {
  if (!function.contains("arguments")) return;
  Json& arguments = function["arguments"];
  if (arguments.is_string() && !style.takes_text_arguments) {
    const std::string text = arguments;
    const std::string source = fmt::format("the arguments of a tool call in message {}", number);
    arguments = text.empty() ? Json::object() : parse_ordered_json(text, source);
    require(arguments.is_object(), "{} must hold a JSON object", source);
  } else if (!arguments.is_string() && !style.takes_object_arguments) {
    arguments = python_json(arguments);
  }
}

}  // namespace

ChatStyle ChatStyle::of(const ChatProgram& program) { return StyleProbe(program).learn(); }

Conversation ChatStyle::adapt(Conversation conversation) const {
  if (needs_tool_list && conversation.tools.is_null()) conversation.tools = Json::array();
  for (size_t i = 0; i < conversation.size(); ++i) {
    Json& message = conversation.messages[i];
    if (conversation.has_calls(i)) {
      for (Json& call : message["tool_calls"]) adapt_arguments(*this, function_of(call), i + 1);
      if (content_beside_calls && message.value("content", "").empty())
        message["content"] = *content_beside_calls;
    }
    if (!message.contains("content") || !message["content"].is_string()) continue;
    std::string_view text = message["content"].get_ref<const std::string&>();
    if (i == 0 && text.starts_with(begin_token)) text.remove_prefix(begin_token.size());
    for (const std::string* marker : {&last_marker, &inner_marker}) {
      const std::string_view tag = trailing_tag(*marker);
      const std::string_view trimmed = jinja::strip(text, false, true);
      if (conversation.is_answer(i) && !tag.empty() && trimmed.ends_with(tag))
        text = trimmed.substr(0, trimmed.size() - tag.size());
    }
    message["content"] =
        needs_parts ? Json::array({Json{{"type", "text"}, {"text", text}}}) : Json(text);
  }
  return conversation;
}

std::string_view ChatStyle::leading_marker(std::string_view text) const {
  if (!eos_token.empty() && text.starts_with(eos_token)) return text.substr(0, eos_token.size());
  return text.starts_with("<|") || text.starts_with("<｜") ? text.substr(0, text.find('>') + 1)
                                                           : "";
}

std::vector<std::string> ChatStyle::end_markers() const {
  std::vector<std::string> markers = {last_marker, call_marker, inner_marker};
  std::erase(markers, "");
  return markers;
}

std::string_view start_within(std::string_view text, std::string_view prompt) {
  const std::string_view shared = common_start(text, prompt);
  const size_t at = shared.find_last_of("<>");
  const bool splits_tag =
      shared.size() < prompt.size() && at != std::string::npos && shared[at] == '<';
  return splits_tag ? shared.substr(0, at) : shared;
}

std::string_view end_marker_in(std::string_view footer) {
  const std::string_view marker = jinja::strip(footer, false, true);
  return marker.empty() ? footer : marker;
}

}  // namespace switchyard::data
