// Reading and writing tokenizer.json.
#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/text.h"
#include "data/tokenizer.h"

namespace switchyard::data {
namespace {

using nlohmann::json;

constexpr int64_t kMaxId = 1 << 24;
// What ByteLevel splits by when `use_regex` is set.
constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// The file spells each byte as a visible character: itself where that is one, else U+0100 on.
std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    append_utf8(spellings[byte], visible ? byte : spare++);
  }
  return spellings;
}

const json& member(const json& object, const char* key) {
  static const json kNull;
  return object.contains(key) ? object.at(key) : kNull;
}

bool is_unset(const json& value) {
  if (value.is_string()) return value.get<std::string>().empty();
  return value.is_null() || value == false || value == 0;
}

}  // namespace

class TokenizerReader {
 public:
  TokenizerReader(Tokenizer& tokenizer, std::string source)
      : out_(tokenizer), source_(std::move(source)) {
    const auto spellings = byte_spellings();
    for (size_t byte = 0; byte < 256; ++byte) bytes_[spellings[byte]] = static_cast<char>(byte);
  }

  void read(const json& file) {
    if (const json& normalizer = member(file, "normalizer"); !normalizer.is_null()) {
      support(normalizer.at("type") == "NFC", "the normalizer " + normalizer.at("type").dump());
      out_.normalize_to_nfc_ = true;
    }
    read_pre_tokenizer(member(file, "pre_tokenizer"));
    support(saw_byte_level_, "a tokeniser without the ByteLevel pre-tokenizer");
    check_post_processor(member(file, "post_processor"));
    read_model(file.at("model"));
    for (const json& added : member(file, "added_tokens")) read_added(added);
    std::ranges::stable_sort(out_.added_, std::greater(),
                             [](const auto& added) { return added.first.size(); });
  }

 private:
  void support(bool supported, const std::string& what) const {
    require(supported, "{}: {} is not supported yet", source_, what);
  }

  void read_pre_tokenizer(const json& step) {
    if (step.is_null()) return;
    const std::string type = step.at("type");
    support(!saw_byte_level_, "the pre-tokenizer " + type + " after ByteLevel");
    if (type == "Sequence") {
      for (const json& inner : step.at("pretokenizers")) read_pre_tokenizer(inner);
    } else if (type == "Split") {
      support(step.at("behavior") == "Isolated" && is_unset(member(step, "invert")) &&
                  step.at("pattern").contains("Regex"),
              "a Split other than an isolating regular expression");
      out_.splitters_.emplace_back(step.at("pattern").at("Regex").get<std::string>(), source_);
    } else {
      support(type == "ByteLevel", "the pre-tokenizer " + type);
      support(!step.value("add_prefix_space", true), "add_prefix_space");
      if (step.value("use_regex", true)) out_.splitters_.emplace_back(kGpt2Pattern, source_);
      saw_byte_level_ = true;
    }
  }

  void check_post_processor(const json& step) const {
    if (step.is_null() || step.at("type") == "ByteLevel") return;
    if (step.at("type") == "Sequence") {
      for (const json& inner : step.at("processors")) check_post_processor(inner);
      return;
    }
    support(step.at("type") == "TemplateProcessing" && step.at("single").size() == 1,
            "a post_processor that adds tokens");
  }

  // Nothing if the spelling is not byte-level, as with a special token listed in the vocabulary.
  std::optional<std::string> to_bytes(const std::string& spelling) const {
    std::string bytes;
    for (size_t at = 0; at < spelling.size();) {
      const size_t length = static_cast<uint8_t>(spelling[at]) < 0x80 ? 1 : 2;
      const auto byte = bytes_.find(spelling.substr(at, length));
      if (byte == bytes_.end()) return std::nullopt;
      bytes += byte->second;
      at += length;
    }
    return bytes;
  }

  int32_t define(const json& number, std::string bytes) {
    if (!number.is_number_unsigned() || number >= kMaxId) {
      reject("{}: the token id {} is not between 0 and {}", source_, number.dump(), kMaxId);
    }
    const int32_t id = number;
    if (id >= out_.size()) out_.pieces_.resize(id + 1);
    out_.pieces_[id] = std::move(bytes);
    return id;
  }

  void read_model(const json& model) {
    support(model.value("type", "BPE") == "BPE", "the model " + member(model, "type").dump());
    for (const char* key :
         {"dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"}) {
      support(is_unset(member(model, key)), key);
    }
    out_.whole_words_first_ = member(model, "ignore_merges") == true;
    const json& vocabulary = model.at("vocab");
    for (const auto& [spelling, number] : vocabulary.items()) {
      const auto bytes = to_bytes(spelling);
      const int32_t id = define(number, bytes.value_or(spelling));
      if (bytes) out_.ids_[*bytes] = id;
    }
    for (int byte = 0; byte < 256; ++byte) {
      const auto found = out_.ids_.find(std::string(1, static_cast<char>(byte)));
      support(found != out_.ids_.end(), "a vocabulary that lacks some of the 256 bytes");
      out_.byte_ids_[byte] = found->second;
    }
    int32_t rank = 0;
    for (const json& merge : model.at("merges")) {
      std::string left = merge.is_array() ? merge.at(0) : merge;
      const size_t space = left.find(' ');
      const std::string right =
          merge.is_array() ? merge.at(1).get<std::string>() : left.substr(space + 1);
      if (!merge.is_array()) left.resize(std::min(space, left.size()));
      out_.merges_[Tokenizer::pair_key(vocabulary.at(left), vocabulary.at(right))] = {
          rank++, vocabulary.at(left + right)};
    }
  }

  void read_added(const json& added) {
    const std::string content = added.at("content");
    for (const char* key : {"single_word", "lstrip", "rstrip"}) {
      support(is_unset(member(added, key)), fmt::format("{} on the token {}", key, content));
    }
    if (!content.empty()) out_.added_.emplace_back(content, define(added.at("id"), content));
  }

  Tokenizer& out_;
  std::string source_;
  std::unordered_map<std::string, char> bytes_;
  bool saw_byte_level_ = false;
};

Tokenizer::Tokenizer(std::string_view json, const std::string& source)
    : fingerprint_(hash_bytes(json)) {
  try {
    TokenizerReader(*this, source).read(parse_json_object(json, source));
  } catch (const nlohmann::json::exception& error) {
    const std::string cause = error.what();
    reject("{} is not a valid tokenizer.json:{}", source, cause.substr(cause.find(']') + 1));
  }
}

std::string byte_tokenizer_json(bool with_end_token) {
  Json vocabulary;
  const auto spellings = byte_spellings();
  for (size_t byte = 0; byte < 256; ++byte) vocabulary[spellings[byte]] = byte;
  Json added = Json::array();
  if (with_end_token) {
    added.push_back({{"id", 256},
                     {"content", kEndOfText},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false},
                     {"special", true}});
  }
  const Json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", false},
                           {"use_regex", false}};
  const Json file = {
      {"version", "1.0"},
      {"added_tokens", added},
      {"normalizer", nullptr},
      {"pre_tokenizer", byte_level},
      {"post_processor", nullptr},
      {"decoder", byte_level},
      {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
  return file.dump(1) + "\n";
}

}  // namespace switchyard::data
