#include "data/chat_template.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <ctime>
#include <optional>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "data/jinja.h"
#include "data/unicode.h"

namespace switchyard::data {
namespace {

using jinja::strip;
using jinja::Value;

// Raise it when the same template and record come to give other text or answers.
constexpr uint64_t kRenderingVersion = 2;
constexpr size_t kMaxTemplateBytes = 256 << 10;
constexpr int kMaxRecordDepth = 60;
// Each rendering may take this many steps, and more for each byte and value of its record.
constexpr size_t kSteps = 1 << 20;
constexpr size_t kStepsPerByte = 16;
constexpr size_t kStepsPerValue = 1 << 12;

constexpr std::string_view kContent = "{content}";

// Training data is written as on 1 January 2025, so that it is the same on any day.
constexpr std::time_t kTrainingTime = 1'735'689'600;

bool writes_the_date(std::string_view jinja) {
  return jinja.find("strftime_now") != std::string_view::npos;
}

std::optional<std::time_t> source_date_epoch() {
  constexpr std::time_t kYear10000 = 253'402'300'800;
  const char* variable = std::getenv("SOURCE_DATE_EPOCH");
  const std::string_view text = variable == nullptr ? "" : variable;
  if (text.empty()) return std::nullopt;
  std::time_t seconds = -1;
  const char* end = std::from_chars(text.begin(), text.end(), seconds).ptr;
  require(end == text.end() && seconds >= 0 && seconds < kYear10000,
          "SOURCE_DATE_EPOCH must be a number of seconds since 1970, not {:?}", text);
  return seconds;
}

Value to_value(const Json& json, size_t& steps, int depth = 0) {
  require(depth <= kMaxRecordDepth, "the record is nested more than {} deep", kMaxRecordDepth);
  steps += kStepsPerValue;
  if (json.is_string()) {
    steps += kStepsPerByte * json.get_ref<const std::string&>().size();
    return json.get<std::string>();
  }
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(to_value(item, steps, depth + 1));
    return items;
  }
  if (json.is_object()) {
    jinja::Dict entries;
    for (const auto& [key, item] : json.items())
      entries.emplace_back(key, to_value(item, steps, depth + 1));
    return entries;
  }
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<double>();
  return json.is_null() ? Value(nullptr) : Value(json.get<int64_t>());
}

void check_messages(const Json& messages) {
  require(messages.is_array() && !messages.empty(), "messages must be a list of at least one turn");
  for (size_t i = 0; i < messages.size(); ++i) {
    const Json& message = messages[i];
    const auto has = [&](const char* key) {
      return message.contains(key) && !message[key].is_null();
    };
    require(has("role") && message["role"].is_string(),
            R"(message {} has no role; write it as {{"role": ..., "content": ...}})", i + 1);
    require(has("content") || has("tool_calls"), "message {} has no content", i + 1);
    require(!has("content") || message["content"].is_string() || message["content"].is_array(),
            "the content of message {} is not text", i + 1);
  }
}

// A weight of 0 keeps an assistant's turn as context only.
bool is_muted(const Json& messages, size_t index) {
  const Json weight = messages[index].value("weight", Json());
  if (weight.is_null()) return false;
  require(weight == 0 || weight == 1, "the weight of message {} must be 0 or 1", index + 1);
  return weight == 0;
}

jinja::Dict special_tokens(const nlohmann::json& settings) {
  jinja::Dict tokens;
  for (const auto& [key, value] : settings.items()) {
    const nlohmann::json& text = value.contains("content") ? value["content"] : value;
    if (key.ends_with("_token") && text.is_string())
      tokens.emplace_back(key, text.get<std::string>());
  }
  return tokens;
}

bool has_generation_block(const jinja::Node& node) {
  return node.kind == jinja::Node::Kind::kGeneration ||
         std::ranges::any_of(node.children, has_generation_block);
}

std::string_view common_start(std::string_view a, std::string_view b) {
  size_t size = std::ranges::mismatch(a, b).in1 - a.begin();
  while (size > 0 && size < a.size() && is_continuation(a[size])) --size;
  return a.substr(0, size);
}

// An end marker does not include the line break that sets the next turn off, unless that is all.
std::string_view end_marker_in(std::string_view footer) {
  const std::string_view marker = strip(footer, false, true);
  return marker.empty() ? footer : marker;
}

std::string literal(std::string_view text) { return Json(text).dump(); }

}  // namespace

// A template that does not mark its answers with {% generation %} is watched as it loops over the
// messages. Rendering ever longer conversations would not do, since some templates write a turn
// differently once it is no longer the last.
class ChatTemplate::Format {
 public:
  Format(std::string_view jinja, jinja::Dict tokens, std::string source)
      : source_(std::move(source)), tokens_(std::move(tokens)) {
    require(jinja.size() <= kMaxTemplateBytes, "{} is larger than {} KB", source_,
            kMaxTemplateBytes >> 10);
    require(find_invalid_utf8(jinja) == std::string::npos, "{} is not UTF-8", source_);
    try {
      program_ = jinja::parse(jinja);
    } catch (const InputError& error) {
      reject("{}, {}", source_, error.what());
    }
    marks_answers_ = has_generation_block(program_);
    if (writes_the_date(jinja)) chosen_time_ = source_date_epoch();
    learn_markers();
  }

  struct Rendering {
    std::string text;
    std::vector<jinja::Span> turns;  // For each message. Empty where it is not known.
    std::vector<jinja::Span> generations;
  };

  std::time_t training_time() const { return chosen_time_.value_or(kTrainingTime); }

  Rendering run(const Json& messages, const Json& tools, bool add_generation_prompt,
                bool is_live = false, const Json& kwargs = nullptr) const {
    check_messages(messages);
    require(tools.is_null() || tools.is_array(), "tools must be a list");
    size_t steps = kSteps;
    const Value turns = to_value(messages, steps);
    jinja::Dict variables = {{"messages", turns},
                             {"tools", to_value(tools, steps)},
                             {"documents", nullptr},
                             {"add_generation_prompt", add_generation_prompt}};
    variables.insert(variables.end(), tokens_.begin(), tokens_.end());
    require(kwargs.is_null() || kwargs.is_object(), "chat_template_kwargs must be an object");
    for (const auto& [name, value] : kwargs.items())
      jinja::assign(variables, name, to_value(value, steps));
    std::tm now{};
    const bool is_today = is_live && !chosen_time_;
    const std::time_t seconds = is_today ? std::time(nullptr) : training_time();
    (is_today ? localtime_r : gmtime_r)(&seconds, &now);
    try {
      jinja::Output output = jinja::run(program_, std::move(variables), now, jinja::Budget(steps));
      Rendering rendering{std::move(output.text), {}, std::move(output.generations)};
      for (const Value& turn : *turns.list()) rendering.turns.push_back(output.visits[turn.dict()]);
      return rendering;
    } catch (const InputError& error) {
      reject("{}, {}", source_, error.what());
    }
  }

  RenderedChat render(const Json& messages, const Json& tools, size_t first_answer,
                      const Json& kwargs) const {
    require(ends_answers_,
            "{} has no end marker inside the assistant's turn, so the model could not learn to "
            "stop; in data.chat_template give role markers, or a copy that writes one after the "
            "content (inside any {{% generation %}} block)",
            source_);
    Rendering all = run(messages, tools, false, false, kwargs);
    warn_if_dropped(messages[0], all.text);
    size_t done = 0;
    for (size_t i = 0; i < std::min(first_answer, messages.size()); ++i)
      done = std::max(done, all.turns[i].end);
    require(first_answer == 0 || done > 0, "{} does not show where the prompt ends", source_);
    std::vector<jinja::Span> spans = std::move(all.generations);
    for (size_t i = first_answer; i < messages.size(); ++i) {
      if (messages[i]["role"] != "assistant") continue;
      const jinja::Span turn = all.turns[i];
      if (is_muted(messages, i)) {
        require(!marks_answers_ || turn.end > turn.begin,
                "{} does not show where message {} is, which has weight 0", source_, i + 1);
        std::erase_if(spans, [&](jinja::Span span) {
          return span.begin < turn.end && turn.begin < span.end;
        });
      } else if (!marks_answers_) {
        spans.push_back(answer_in(all.text, turn));
      }
    }
    std::ranges::sort(spans, {}, &jinja::Span::begin);
    RenderedChat chat{std::move(all.text)};
    for (const auto& [begin, end] : spans) {
      if (end > std::max(begin, done)) chat.answers.push_back({std::max(begin, done), end});
      done = std::max(done, end);
    }
    return chat;
  }

  const std::string& end_marker() const { return end_marker_; }

 private:
  jinja::Span answer_in(std::string_view text, jinja::Span turn) const {
    std::string_view answer = text.substr(turn.begin, turn.end - turn.begin);
    answer.remove_prefix(common_start(answer, header_).size());
    if (answer.ends_with(separator_)) answer.remove_suffix(separator_.size());
    const size_t begin = answer.data() - text.data();
    return {begin, begin + answer.size()};
  }

  // Some of Mistral's templates write the system message only if the user has the last word.
  void warn_if_dropped(const Json& message, std::string_view text) const {
    if (message["role"] != "system" || !message.value("content", Json()).is_string()) return;
    const std::string_view content =
        strip(message["content"].get_ref<const std::string&>(), true, true);
    if (text.find(content.substr(0, 32)) == std::string::npos && !has_warned_.exchange(true))
      log::warn("{} leaves out a record's system message; data.chat_template can replace it",
                source_);
  }

  // Renders a made-up conversation, to see what stands around an answer.
  void learn_markers() {
    constexpr std::string_view kAnswer = "Probe answer";
    constexpr std::string_view kLast = "Last";
    const auto turn = [](const char* role, std::string_view content) {
      return Json{{"role", role}, {"content", content}};
    };
    const Json question = Json::array({turn("user", "Probe question")});
    const Rendering whole = run(
        {question[0], turn("assistant", kAnswer), turn("user", "Next"), turn("assistant", kLast)},
        nullptr, false);
    const bool is_marked = !whole.generations.empty();
    const jinja::Span span = is_marked ? whole.generations.front() : whole.turns[1];
    const auto text = std::string_view(whole.text).substr(span.begin, span.end - span.begin);
    const size_t content = text.find(kAnswer);
    require(
        content != std::string::npos,
        "{} does not show which text is the assistant's; mark that with {{% generation %}} in a "
        "copy, or give role markers, in data.chat_template",
        source_);
    const std::string_view footer = text.substr(content + kAnswer.size());
    end_marker_ = end_marker_in(footer);
    separator_ = footer.substr(end_marker_.size());
    // Some templates end only the last answer, and GPT-OSS's ends it in its own way.
    const jinja::Span last = is_marked ? whole.generations.back() : whole.turns[3];
    const auto so_far = std::string_view(whole.text).substr(0, last.end);
    ends_answers_ = !footer.empty() || !so_far.ends_with(kLast);
    if (const size_t at = so_far.rfind(kLast); at != std::string::npos && !so_far.ends_with(kLast))
      end_marker_ = end_marker_in(so_far.substr(at + kLast.size()));

    // The header is what the model is given when it is asked to answer.
    const std::string asked = run(question, nullptr, true).text;
    const std::string_view cue = std::string_view(asked).substr(
        common_start(asked, run(question, nullptr, false).text).size());
    const std::string_view before = text.substr(0, content);
    header_ = common_start(before, cue);
    if (header_.empty()) header_ = before.substr(0, before.find_last_not_of(' ') + 1);
  }

  std::string source_;
  jinja::Dict tokens_;
  jinja::Node program_{};
  std::optional<std::time_t> chosen_time_;
  bool marks_answers_ = false;
  bool ends_answers_ = false;
  std::string header_;
  std::string end_marker_;
  std::string separator_;
  mutable std::atomic<bool> has_warned_ = false;
};

ChatTemplate::ChatTemplate(std::string_view jinja, const nlohmann::json& settings,
                           const std::string& source)
    : format_(std::make_shared<Format>(jinja, special_tokens(settings), source)),
      fingerprint_(hash_bytes(jinja, kRenderingVersion)) {
  for (const auto& [name, token] : special_tokens(settings))
    fingerprint_ = hash_bytes(name + "=" + token.as_string(), fingerprint_);
  if (writes_the_date(jinja)) fingerprint_ = hash_number(format_->training_time(), fingerprint_);
}

RenderedChat ChatTemplate::render(const Json& messages, const Json& tools, size_t first_answer,
                                  const Json& kwargs) const {
  return format_->render(messages, tools, first_answer, kwargs);
}

std::string ChatTemplate::prompt(const Json& messages) const {
  return format_->run(messages, nullptr, true, /*is_live=*/true).text;
}

const std::string& ChatTemplate::end_marker() const { return format_->end_marker(); }

std::string declared_chat_template(const Json& declared, std::string_view begin) {
  require(declared.is_object(), "data.chat_template must give a file, or a text for each role");
  for (const auto& [key, value] : declared.items())
    require(value.is_string(), "data.chat_template.{} must be text; put it in quotes", key);
  if (declared.contains("file")) {
    require(declared.size() == 1, "data.chat_template takes either a file or roles, not both");
    return read_text(declared["file"].get<std::string>());
  }
  for (const char* role : {"user", "assistant"})
    require(declared.contains(role), "data.chat_template.{} is missing", role);

  std::string branches;
  std::string_view cue;
  for (const auto& [role, value] : declared.items()) {
    const std::string_view marked = value.get_ref<const std::string&>();
    const size_t at = marked.find(kContent);
    require(at != std::string::npos && at == marked.rfind(kContent),
            "data.chat_template.{} must hold {} once", role, kContent);
    const std::string_view header = marked.substr(0, at);
    const std::string_view footer = marked.substr(at + kContent.size());
    branches += fmt::format("  {{%- {} message.role == {} %}}\n", branches.empty() ? "if" : "elif",
                            literal(role));
    if (!header.starts_with(begin))
      branches += fmt::format("    {{{{- {} if loop.first }}}}\n", literal(begin));
    const auto write = [](std::string_view before, std::string_view after) {
      return fmt::format("{{{{- {} + message.content + {} }}}}", literal(before), literal(after));
    };
    if (role != "assistant") {
      branches += "    " + write(header, footer) + "\n";
      continue;
    }
    require(!footer.empty(),
            "data.chat_template.assistant needs an end marker after {}, or the model cannot learn "
            "to stop",
            kContent);
    cue = header.substr(0, header.find_last_not_of(' ') + 1);  // A space belongs to the next word.
    const std::string_view marker = end_marker_in(footer);
    branches += fmt::format(
        "    {{{{- {} }}}}\n    {{%- generation %}}{}{{% endgeneration %}}\n    {{{{- {} }}}}\n",
        literal(cue), write(header.substr(cue.size()), marker),
        literal(footer.substr(marker.size())));
  }
  return "{%- for message in messages %}\n" + branches +
         "  {%- else %}\n"
         "    {{- raise_exception('no markers are declared for the role ' + message.role) }}\n"
         "  {%- endif %}\n"
         "{%- endfor %}\n"
         "{{- " +
         literal(cue) + " if add_generation_prompt }}\n";
}

}  // namespace switchyard::data
