#include "data/chunk_encoder.h"

#include <simdjson.h>

#include "base/error.h"
#include "base/text.h"
#include "data/examples.h"

namespace switchyard::data {
namespace {

namespace ondemand = simdjson::ondemand;

constexpr std::string_view kUsualTextField = "text";

void check(simdjson::error_code error) {
  if (error == simdjson::SUCCESS) return;
  require(error != simdjson::UNCLOSED_STRING && error != simdjson::UNESCAPED_CHARS,
          "not valid JSON: a string is cut short, or has a line break, tab or quote that is not "
          "escaped");
  require(error != simdjson::STRING_ERROR,
          "not valid JSON: a string has a bad escape, or half of a surrogate pair");
  reject("not valid JSON: a quote, comma, colon or bracket is missing or out of place");
}

template <typename T>
T unwrap(simdjson::simdjson_result<T>&& result) {
  T value;
  check(std::move(result).get(value));
  return value;
}

std::string excerpt(std::string_view json) {
  return repair_utf8(json.substr(0, std::min<size_t>(json.find_first_of("\r\n"), 40)));
}

Json parse(std::string_view json) {
  try {
    return Json::parse(json);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    reject("not valid JSON:{}", repair_utf8(cause.substr(cause.rfind(" -") + 2, 200)));
  }
}

// Datasets in Parquet often keep a list of mixed objects as its JSON text.
Json parse_list(std::string_view json) {
  if (json.empty()) return {};
  Json value = parse(json);
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  if (text.empty()) return {};
  parse_json_object(fmt::format(R"({{"list": {}}})", text), "a list given as text");  // Its depth.
  return parse(text);
}

// The fields of a record. Null counts as absent, and other fields are skipped unread, so that a
// NaN from Python does no harm there.
struct Record {
  std::optional<std::string_view> text;
  std::string_view messages;  // This and the rest are JSON.
  std::string_view tools;
  std::string_view prompt;
  std::string_view completion;
  std::vector<std::string_view> names;
  std::vector<std::string_view> nulls;

  std::string_view* json_field(std::string_view name) {
    if (name == "messages") return &messages;
    if (name == "tools") return &tools;
    if (name == "prompt") return &prompt;
    return name == "completion" ? &completion : nullptr;
  }
};

[[noreturn]] void reject_fields(const Record& record, const std::string& text_field) {
  constexpr size_t kMostNames = 12;
  if (!record.nulls.empty()) {
    reject("the field '{}' is null; fill it in or remove the record", record.nulls[0]);
  }
  const std::span names(record.names.data(), std::min(record.names.size(), kMostNames));
  reject(
      "the record has no field '{}', nor 'messages', nor 'prompt' and 'completion', but {}; if one "
      "holds the text, name it as text_field; a dialogue needs 'messages' with 'role' and "
      "'content'",
      text_field, names.empty() ? "is empty" : fmt::format("has '{}'", fmt::join(names, "', '")));
}

}  // namespace

class ChunkEncoder::Implementation {
 public:
  Implementation(const Vocabulary& vocabulary, const Frame& frame, const std::string& text_field)
      : vocabulary_(vocabulary),
        frame_(frame),
        text_field_(text_field),
        encoder_(vocabulary.tokenizer()) {}

  EncodedChunk encode(Chunk& chunk) {
    const DataFile& file = *chunk.file;
    if (file.kind == DataFile::Kind::kText) add_text(chunk.text, chunk.is_first, chunk.is_last);
    chunk.text.append(simdjson::SIMDJSON_PADDING, ' ');
    for (const auto& [offset, size, line] : chunk.records) {
      const std::string_view json(&chunk.text[offset], size);
      try {
        add_record(read_record(json));
      } catch (const InputError& error) {
        if (file.kind == DataFile::Kind::kJson) check_text(json, file.path, line);
        reject("{}: {}", locate(file, line),
               simdjson::validate_utf8(json) ? error.what() : "the text is not UTF-8");
      }
    }
    return std::exchange(encoded_, {});
  }

 private:
  Record read_record(std::string_view json) {
    if (json[0] != '{' && json[0] != '"') {
      reject(R"(expected a record such as {{"{}": "..."}}, not {})", text_field_, excerpt(json));
    }
    ondemand::document document;
    check(parser_.iterate(json, json.size() + simdjson::SIMDJSON_PADDING).get(document));
    if (json[0] == '"') return {.text = unwrap(document.get_string())};
    Record record;
    for (auto entry : unwrap(document.get_object())) {
      ondemand::field field = unwrap(std::move(entry));
      const std::string_view name = record.names.emplace_back(unwrap(field.unescaped_key()));
      std::string_view* json_field = record.json_field(name);
      if (name != text_field_ && json_field == nullptr) continue;
      ondemand::value value = field.value();
      const ondemand::json_type type = unwrap(value.type());
      if (type == ondemand::json_type::null) {
        if (name != "tools") record.nulls.push_back(name);
      } else if (name == text_field_ && type == ondemand::json_type::string) {
        record.text = unwrap(value.get_string());
      } else if (json_field != nullptr) {
        *json_field = unwrap(simdjson::to_json_string(value));
      } else {
        reject("the field '{}' must be text, not {}", name,
               excerpt(unwrap(simdjson::to_json_string(value))));
      }
    }
    if (document.current_location().error() != simdjson::OUT_OF_BOUNDS)
      check(simdjson::TRAILING_CONTENT);
    return record;
  }

  void add_record(const Record& record) {
    const bool is_completion = !record.prompt.empty() && !record.completion.empty();
    const bool is_example = is_completion || !record.messages.empty();
    if (record.text && (!is_example || text_field_ != kUsualTextField)) {
      if (!record.text->empty()) add_text(*record.text, true, true);
      return;
    }
    if (!is_example) reject_fields(record, text_field_);
    const Example example = encode_example(record);
    for (size_t i = 0; i < example.ids.size(); ++i) {
      // Nothing of its own comes before an example's first token, so that cannot be predicted.
      const Token marks = i == 0 ? kStartsDocument | kUnscored : example.scored[i] ? 0 : kUnscored;
      encoded_.examples.push_back(example.ids[i] | marks);
    }
  }

  Example encode_example(const Record& record) {
    if (!examples_) examples_.emplace(vocabulary_, frame_);
    if (!record.messages.empty()) {
      return examples_->chat(parse_list(record.messages), parse_list(record.tools), 0);
    }
    Json prompt = parse(record.prompt);
    const Json completion = parse(record.completion);
    if (prompt.is_string() && completion.is_string()) {
      return examples_->completion(prompt.get_ref<const std::string&>(),
                                   completion.get_ref<const std::string&>());
    }
    require(prompt.is_array() && completion.is_array(),
            "'prompt' and 'completion' must both be text, or both be lists of messages");
    const size_t first_scored = prompt.size();
    prompt.insert(prompt.end(), completion.begin(), completion.end());
    return examples_->chat(prompt, parse_list(record.tools), first_scored);
  }

  void add_text(std::string_view text, bool starts, bool ends) {
    ids_.clear();
    if (starts) ids_ = frame_.begin;
    encoder_.encode(text, ids_, /*after_cut=*/!starts);
    if (ends) ids_.insert(ids_.end(), frame_.end.begin(), frame_.end.end());
    std::vector<Token>& tokens = encoded_.documents;
    const auto first = tokens.insert(tokens.end(), ids_.begin(), ids_.end());
    if (starts && !ids_.empty()) *first |= kStartsDocument;
  }

  const Vocabulary& vocabulary_;
  const Frame& frame_;
  const std::string& text_field_;
  Encoder encoder_;
  std::optional<ExampleEncoder> examples_;
  ondemand::parser parser_;
  std::vector<int32_t> ids_;
  EncodedChunk encoded_;
};

std::vector<std::string> record_fields(const std::string& text_field) {
  return {text_field, "messages", "tools", "prompt", "completion"};
}

ChunkEncoder::ChunkEncoder(const Vocabulary& vocabulary, const Frame& frame,
                           const std::string& text_field)
    : implementation_(std::make_unique<Implementation>(vocabulary, frame, text_field)) {}

ChunkEncoder::~ChunkEncoder() = default;

EncodedChunk ChunkEncoder::encode(Chunk& chunk) { return implementation_->encode(chunk); }

}  // namespace switchyard::data
