#include "data/records/messages.h"

#include <optional>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "data/chat/conversation.h"
#include "data/records/record_parts.h"

namespace switchyard::data {
namespace {

constexpr const char* kTrainFlags[] = {"train", "training", "loss"};
constexpr const char* kTrainDetails[] = {"train_detail", "training_detail",
                                         "reasoning_training_detail"};
// The keys that hold media in a turn or in a part of its content, and the types of such parts.
constexpr const char* kMediaKeys[] = {"image", "images", "image_url", "input_image",
                                      "audio", "audios", "audio_url", "input_audio",
                                      "video", "videos", "video_url", "input_video"};
constexpr std::string_view kPartlyScored =
    "only a part of it is to be scored, but a turn is scored whole; write the record as 'segments'";

// Removes the first of `keys` that the object has, and returns its value.
Json take_key(Json& object, std::span<const std::string> keys) {
  for (const std::string& key : keys) {
    if (!object.contains(key)) continue;
    Json value = std::move(object[key]);
    object.erase(key);
    return value;
  }
  return {};
}

// A list, from its JSON text too. Its items may be JSON texts in turn, and one object will do.
Json list_of_objects(Json value, std::string_view field) {
  value = parse_if_text(std::move(value), field);
  if (value.is_null()) return Json::array();
  if (value.is_object()) return Json::array({std::move(value)});
  require(value.is_array(), "'{}' must be a list", field);
  for (Json& item : value) {
    if (item.is_string() && item.get_ref<const std::string&>().starts_with('{'))
      item = parse_if_text(std::move(item), field);
    if (!item.is_object())
      reject("'{}' must be a list of objects, but holds {}", field, excerpt(item.dump()));
  }
  return value;
}

Json as_function(Json function) {
  if (function.contains("function") || !function.contains("name")) return function;
  return {{"type", "function"}, {"function", std::move(function)}};
}

// What the flags of a turn or of a content part say, if it has any.
std::optional<bool> train_flag(const Json& object) {
  for (const char* key : kTrainFlags) {
    if (!object.contains(key)) continue;
    const Json& flag = object[key];
    require(flag.is_boolean() || flag == 0 || flag == 1, "'{}' must be true or false, not {}", key,
            excerpt(flag.dump()));
    return flag == true || flag == 1;
  }
  return std::nullopt;
}

size_t count_filled(const Json& object) {
  return std::ranges::count_if(object, [](const Json& value) { return !value.is_null(); });
}

bool is_text_type(const Json& type) {
  return type == "text" || type == "input_text" || type == "output_text";
}

// An item of a tool's own result may have a `type` too, but has other fields beside it.
bool is_text_part(const Json& item) {
  return item.is_object() && count_filled(item) <= 2 && is_text_type(item.value("type", Json()));
}

bool is_media_part(const Json& item) {
  return item.is_object() && std::ranges::any_of(kMediaKeys, [&](const char* type) {
           return item.value("type", Json()) == type &&
                  (count_filled(item) <= 2 || item.contains(type) || item.contains("data"));
         });
}

void require_no_media(const Json& object, std::string_view subject) {
  for (const char* key : kMediaKeys) {
    require(object.value(key, Json()).empty(), "{} has '{}', but only text can be trained on",
            subject, key);
  }
}

void require_text_type(const Json& part) {
  const Json type = part.value("type", Json("text"));
  require(is_text_type(type), "its content has a part of type {}, but only text can be trained on",
          type.dump());
}

struct JoinedParts {
  std::string text;
  bool is_scored = true;
};

JoinedParts join_parts(Json parts) {
  static const std::string kTextKeys[] = {"text", "content", "value"};
  JoinedParts joined;
  std::set<bool> flags;
  for (Json& part : parts) {
    if (part.is_string()) part = {{"text", part}};
    require(part.is_object(), "its content holds {}, which is not text", excerpt(part.dump()));
    erase_nulls(part);
    require_text_type(part);
    require_no_media(part, "a part of its content");
    const Json text = take_key(part, kTextKeys);
    if (!text.is_string()) reject("its content has a part with no text: {}", excerpt(part.dump()));
    joined.text += text.get_ref<const std::string&>();
    joined.is_scored = train_flag(part).value_or(part.value("weight", Json(1)) != 0);
    flags.insert(joined.is_scored);
  }
  require(flags.size() <= 1, "{}", kPartlyScored);
  return joined;
}

// Returns whether the content's own flags let it be scored.
bool flatten_content(Json& content, bool is_tool_result) {
  if (content.is_string() || content.is_null()) return true;
  if (content.is_object() && !is_tool_result) content = Json::array({content});
  if (content.is_array() &&
      (!is_tool_result || (!content.empty() && std::ranges::all_of(content, is_text_part)))) {
    JoinedParts joined = join_parts(std::move(content));
    content = std::move(joined.text);
    return joined.is_scored;
  }
  require(is_tool_result, "its content must be text, not {}", excerpt(content.dump()));
  for (const Json& item : content.is_array() ? content : Json::array({content})) {
    if (is_media_part(item)) require_text_type(item);
  }
  content = python_json(content);
  return true;
}

// Removes the first `open`...`close` from the text, and returns what stood between them.
std::optional<std::string> cut_between(std::string& text, std::string_view open,
                                       std::string_view close) {
  const size_t begin = text.find(open);
  const size_t end = text.find(close, begin);
  if (end == std::string::npos) return std::nullopt;
  std::string inside = text.substr(begin + open.size(), end - begin - open.size());
  text.erase(begin, end + close.size() - begin);
  return inside;
}

// ShareGPT's function_call turn holds the JSON of one call or of several. Text may stand beside
// it, if that is within <think> tags or the calls are within <tool_call> tags.
void unpack_function_call(Json& message) {
  Json& content = message["content"];
  std::vector<Json> texts;
  if (!content.is_string()) {
    texts.push_back(std::exchange(content, nullptr));
  } else {
    std::string rest = std::exchange(content, nullptr);
    while (auto call = cut_between(rest, "<tool_call>", "</tool_call>")) texts.emplace_back(*call);
    if (texts.empty()) {
      if (const auto thought = cut_between(rest, kThink, kEndThink))
        content = fmt::format("{}{}{}", kThink, *thought, kEndThink);
      texts.emplace_back(rest);
    } else if (!trimmed(rest).empty()) {
      content = trimmed(rest);
    }
  }
  Json calls = Json::array();
  for (Json& text : texts) {
    for (Json& call : list_of_objects(std::move(text), "function_call")) {
      calls.push_back(as_function(std::move(call)));
      require(calls.back().contains("function"), "its function call has no 'name'");
    }
  }
  message["role"] = "assistant";
  message["tool_calls"] = std::move(calls);
}

void gather_tool_calls(Json& message) {
  if (message["role"] == "function_call") return unpack_function_call(message);
  Json calls = list_of_objects(message.value("tool_calls", Json()), "tool_calls");
  if (calls.empty()) {  // OpenAI's older files have one call, under another key.
    calls = list_of_objects(message.value("function_call", Json()), "function_call");
    for (Json& call : calls) call = as_function(std::move(call));
    message.erase("function_call");
  }
  for (Json& call : calls) erase_nulls(call);
  if (calls.empty()) {
    message.erase("tool_calls");
  } else {
    message["tool_calls"] = std::move(calls);
  }
}

void settle_weight(Json& message, bool is_content_scored) {
  for (const char* key : kTrainDetails)
    require(message.value(key, Json()).empty(), "it has '{}', so {}", key, kPartlyScored);
  const std::optional<bool> flag = train_flag(message);
  if (message["role"] != "assistant") {
    require(flag != true,
            "it is marked to be trained on, but only the assistant's turns can be; "
            "write the record as 'segments'");
    return;
  }
  if (message.contains("weight") && message["weight"].is_boolean())
    message["weight"] = message["weight"] == true ? 1 : 0;
  if (flag == false || !is_content_scored) message["weight"] = 0;
}

Json read_message(Json turn, const FieldNames& names) {
  erase_nulls(turn);
  const Json spelling = take_key(turn, names.role_keys());
  require(spelling.is_string(),
          R"(it has no role; write it as {{"role": ..., "content": ...}}, or name its keys in )"
          "fields.role and fields.content");
  const std::string role = names.role_of(spelling.get_ref<const std::string&>());
  if (role.empty()) {
    reject(
        "the role {} is not known; use system, user, assistant or tool, or name it in fields.user, "
        "fields.assistant or fields.other_roles",
        excerpt(spelling.dump()));
  }
  require_no_media(turn, "it");

  Json message = {{"role", role}, {"content", take_key(turn, names.content_keys())}};
  for (const auto& [key, value] : turn.items()) message.emplace(key, std::move(value));
  gather_tool_calls(message);
  const bool is_scored = flatten_content(message["content"], role == "tool" || role == "ipython");
  require(!message["content"].is_null() || message.contains("tool_calls"), "it has no content");
  if (message.contains("reasoning_content")) {
    require(flatten_content(message["reasoning_content"], false) || !is_scored, "{}",
            kPartlyScored);
  }
  settle_weight(message, is_scored);
  return message;
}

}  // namespace

Json read_messages(Json turns, std::string_view field, const FieldNames& names) {
  Json messages = list_of_objects(std::move(turns), field);
  for (size_t i = 0; i < messages.size(); ++i) {
    try {
      messages[i] = read_message(std::move(messages[i]), names);
    } catch (const InputError& error) {
      reject("message {} of '{}': {}", i + 1, field, error.what());
    }
  }
  return messages;
}

Json read_tools(Json tools, bool wrap) {
  tools = list_of_objects(std::move(tools), "tools");
  for (Json& tool : tools) {
    Json& function = function_of(tool);
    if (function.contains("parameters"))
      function["parameters"] = parse_if_text(std::move(function["parameters"]), "parameters");
    if (wrap) tool = as_function(std::move(tool));
  }
  return tools.empty() ? Json() : tools;
}

Json make_message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

void erase_nulls(Json& object) {
  for (auto entry = object.begin(); entry != object.end();)
    entry = entry->is_null() ? object.erase(entry) : std::next(entry);
}

}  // namespace switchyard::data
