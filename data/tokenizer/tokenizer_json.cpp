// Reading and writing tokenizer.json.
#include "data/tokenizer/tokenizer_json.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/named.h"
#include "base/text.h"

namespace switchyard::data {
namespace {

using nlohmann::json;

constexpr size_t kMaxFileBytes = 256 << 20;
constexpr int64_t kMaxId = (1 << 22) - 1;
constexpr size_t kMaxAddedBytes = 1024;
constexpr size_t kMaxSteps = 16;
// How many times longer the steps may make a text, between them.
constexpr size_t kMaxGrowth = 256;
// What ByteLevel splits by when `use_regex` is set.
constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Nothing if the spelling is not byte-level, as with a special token listed in the vocabulary.
std::optional<std::string> spelt_bytes(std::string_view spelling) {
  static const auto kBytes = [] {
    std::vector<int> bytes(512, -1);
    const auto spellings = byte_spellings();
    for (int byte = 0; byte < 256; ++byte) bytes[code_point(spellings[byte])] = byte;
    return bytes;
  }();
  std::string bytes;
  for (; !spelling.empty(); spelling.remove_prefix(first_character(spelling).size())) {
    const char32_t code = code_point(spelling);
    if (code >= kBytes.size() || kBytes[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kBytes[code]);
  }
  return bytes;
}

const std::string& text_of(const json& value) { return value.get_ref<const std::string&>(); }
const json::array_t& list_of(const json& value) { return value.get_ref<const json::array_t&>(); }

std::string brief(const json& value) { return repair_utf8(value.dump().substr(0, 80)); }

bool is_unset(const json& value) {
  if (value.is_string()) return text_of(value).empty();
  return value.is_null() || value == false || value == 0;
}

void support(bool supported, const std::string& what) {
  require(supported, "{} is not supported", what);
}

int32_t read_id(const json& number) {
  if (!number.is_number_unsigned() || number.get<uint64_t>() > kMaxId)
    reject("the token id {} is not between 0 and {}", brief(number), kMaxId);
  return number;
}

// Calls `read` on a step, or on each step of a Sequence, whose list is under `key`.
void for_each_step(const json& step, const char* key,
                   const std::function<void(const std::string&, const json&)>& read) {
  if (step.is_null()) return;
  const std::string& type = text_of(step.at("type"));
  if (type != "Sequence") return read(type, step);
  for (const json& inner : list_of(step.at(key))) for_each_step(inner, key, read);
}

Regex read_pattern(const std::string& pattern) {
  try {
    return Regex(pattern);
  } catch (const InputError& error) {
    reject("cannot use the pattern {}: {}", brief(pattern), error.what());
  }
}

Split read_split(const json& step) {
  constexpr std::string_view kBehaviors[] = {"Isolated", "Removed", "Contiguous",
                                             "MergedWithPrevious", "MergedWithNext"};
  const auto* behavior = std::ranges::find(kBehaviors, text_of(step.at("behavior")));
  support(behavior != std::end(kBehaviors), "the Split behavior " + brief(step.at("behavior")));
  const json& pattern = step.at("pattern");
  return {read_pattern(pattern.contains("Regex") ? text_of(pattern.at("Regex"))
                                                 : literal_pattern(text_of(pattern.at("String")))),
          static_cast<Split::Behavior>(behavior - std::begin(kBehaviors)),
          step.value("invert", false)};
}

class Reader {
 public:
  explicit Reader(Pipeline& out) : out_(out) {}

  // `truncation` and `padding` shape batches, which is the trainer's business.
  void read(const json& file) {
    const auto read_steps = [&](const char* name, const char* list, auto read_one) {
      part_ = name;
      for_each_step(member(file, name), list, std::bind_front(read_one, this));
    };
    try {
      read_steps("normalizer", "normalizers", &Reader::read_normalizer);
      read_steps("pre_tokenizer", "pretokenizers", &Reader::read_pre_tokenizer);
      read_steps("decoder", "decoders", &Reader::read_decoder);
      part_ = "model";
      read_model(file.at("model"));
      part_ = "added_tokens";
      if (!member(file, part_).is_null()) read_added(list_of(file.at(part_)));
      read_steps("post_processor", "processors", &Reader::read_post_processor);
    } catch (const json::exception& error) {
      const std::string cause = error.what();
      reject("this is not a valid tokenizer.json: in {},{}", part_,
             cause.substr(cause.find(']') + 1));
    }
  }

 private:
  void count_step(size_t growth) {
    support(++steps_ <= kMaxSteps, fmt::format("having more than {} steps", kMaxSteps));
    growth_ *= std::max<size_t>(growth, 1);
    support(growth_ <= kMaxGrowth, fmt::format("lengthening text over {} times", kMaxGrowth));
  }

  Replace read_replace(const json& step) {
    const json& from = member(step.at("pattern"), "String");
    support(from.is_string() && !is_unset(from), "Replace of " + brief(step.at("pattern")));
    Replace replace{text_of(from), text_of(step.at("content"))};
    count_step((replace.to.size() + replace.from.size() - 1) / replace.from.size());
    return replace;
  }

  void read_normalizer(const std::string& type, const json& step) {
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      count_step(1);
      out_.normalizers.emplace_back(NormalForm{type.back() == 'C', type[2] == 'K'});
    } else if (type == "Prepend") {
      count_step(1 + text_of(step.at("prepend")).size() / 4);
      out_.normalizers.emplace_back(Prepend{text_of(step.at("prepend"))});
    } else {
      support(type == "Replace", "the normalizer " + type);
      out_.normalizers.emplace_back(read_replace(step));
    }
  }

  void read_pre_tokenizer(const std::string& type, const json& step) {
    support(!model_.byte_level, "the pre-tokenizer " + type + " after ByteLevel");
    count_step(type == "Metaspace" ? 4 : 1);
    auto& steps = out_.pre_tokenizers;
    if (type == "Split") {
      steps.emplace_back(read_split(step));
    } else if (type == "Digits") {
      steps.emplace_back(
          Split{Regex(step.at("individual_digits") == true ? R"(\p{N})" : R"(\p{N}+)")});
    } else if (type == "Metaspace") {
      read_metaspace(step);
    } else {
      support(type == "ByteLevel", "the pre-tokenizer " + type);
      if (step.value("add_prefix_space", true))
        steps.emplace_back(MarkSpaces{" ", MarkSpaces::Prefix::kAlways});
      if (step.value("use_regex", true)) steps.emplace_back(Split{Regex(kGpt2Pattern)});
      model_.byte_level = true;
    }
  }

  void read_metaspace(const json& step) {
    using enum MarkSpaces::Prefix;
    static constexpr Named<MarkSpaces::Prefix> kSchemes[] = {
        {"always", kAlways}, {"first", kAtTextStart}, {"never", kNever}};
    const std::string& mark = text_of(step.at("replacement"));
    support(!mark.empty() && first_character(mark) == mark, "the replacement " + brief(mark));
    const std::string scheme = member(step, "add_prefix_space") == false
                                   ? "never"
                                   : step.value("prepend_scheme", "always");
    const std::optional<MarkSpaces::Prefix> prefix = value_named(scheme, kSchemes);
    support(prefix.has_value(), "the prepend_scheme " + scheme);
    // `tokenizers` goes by offsets in the original text, which these would move.
    const bool moves_start = std::ranges::any_of(out_.normalizers, [&](const Normalizer& each) {
      const auto* replace = std::get_if<Replace>(&each);
      return !out_.pre_tokenizers.empty() ||
             (replace && (replace->to.empty() || first_character(replace->from) != replace->from));
    });
    support(prefix != kAtTextStart || !moves_start, "prepend_scheme first after this normalizer");
    out_.pre_tokenizers.emplace_back(MarkSpaces{mark, *prefix});
    if (member(step, "split") != false) {
      out_.pre_tokenizers.emplace_back(
          Split{Regex(literal_pattern(mark)), Split::Behavior::kMergedWithNext});
    }
  }

  // Bytes are restored as the model spells them, and Strip only drops a text's leading space.
  void read_decoder(const std::string& type, const json& step) {
    if (type == "Replace") {
      decoders_.push_back(read_replace(step));
    } else if (type == "Metaspace" && !is_unset(step.at("replacement"))) {
      count_step(1);
      decoders_.push_back({text_of(step.at("replacement")), " "});
    } else {
      support(type == "ByteLevel" || type == "ByteFallback" || type == "Fuse" || type == "Strip",
              "the decoder " + type);
    }
  }

  std::string decoded(std::string text) const {
    for (const Replace& replace : decoders_) text = replace(text);
    return text;
  }

  void define(int32_t id, std::string piece) {
    if (id >= std::ssize(out_.pieces)) out_.pieces.resize(id + 1);
    out_.pieces[id] = std::move(piece);
  }

  int32_t find(std::string_view spelling) const {
    const auto found = vocabulary_.find(spelling);
    return found == vocabulary_.end() ? kNoToken : found->second;
  }

  void read_model(const json& model) {
    support(model.value("type", "BPE") == "BPE", "the model " + brief(member(model, "type")));
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"})
      support(is_unset(member(model, key)), key);
    read_vocabulary(model.at("vocab").get_ref<const json::object_t&>());
    for (const json& merge : list_of(model.at("merges"))) read_merge(merge);
    if (member(model, "byte_fallback") == true) read_fallback();
    if (const json& unknown = member(model, "unk_token"); !is_unset(unknown)) {
      model_.unknown = find(text_of(unknown));
      require(model_.unknown != kNoToken || spells_everything(),
              "the unk_token {} is not in the vocabulary", brief(unknown));
    }
    model_.fuses_unknown = member(model, "fuse_unk") == true;
    model_.whole_words_first = member(model, "ignore_merges") == true;
    out_.model.emplace(std::move(model_));
  }

  void read_vocabulary(const json::object_t& vocabulary) {
    std::vector<bool> taken(kMaxId + 1);
    vocabulary_.reserve(vocabulary.size());
    model_.ids.reserve(vocabulary.size());
    for (const auto& [spelling, number] : vocabulary) {
      const int32_t id = read_id(number);
      if (taken[id]) reject("the token id {} is given twice, once to {}", id, brief(spelling));
      taken[id] = true;
      vocabulary_[spelling] = id;
      const auto bytes = model_.byte_level ? spelt_bytes(spelling) : spelling;
      if (bytes) model_.ids[*bytes] = id;
      define(id, decoded(bytes.value_or(spelling)));
    }
  }

  // A pair, or in older files one string with a space in it.
  void read_merge(const json& merge) {
    const bool is_pair = merge.is_array();
    std::string_view left = text_of(is_pair ? merge.at(0) : merge);
    const size_t space = left.find(' ');
    if (!is_pair && left.starts_with("#version")) return;
    if (is_pair ? merge.size() != 2 : space == std::string::npos)
      reject("the merge {} is not two tokens", brief(merge));
    const std::string_view right = is_pair ? text_of(merge.at(1)) : left.substr(space + 1);
    if (!is_pair) left = left.substr(0, space);
    const Bpe::Rule rule{find(left), find(right), find(std::string(left).append(right))};
    if (std::min({rule.left, rule.right, rule.result}) == kNoToken)
      reject("the merge {} needs a token that is not in the vocabulary", brief(merge));
    model_.rules.push_back(rule);
  }

  void read_fallback() {
    if (model_.byte_level)
      return support(spells_everything(), "byte_fallback in a ByteLevel model that lacks bytes");
    for (int byte = 0; byte < 256; ++byte) {
      const int32_t id = model_.fallback[byte] = find(fmt::format("<0x{:02X}>", byte));
      if (id != kNoToken) define(id, std::string(1, static_cast<char>(byte)));
    }
  }

  bool spells_everything() const {
    if (!model_.byte_level) return std::ranges::count(model_.fallback, kNoToken) == 0;
    return std::ranges::all_of(byte_spellings(),
                               [&](const std::string& byte) { return find(byte) != kNoToken; });
  }

  // As in `tokenizers`, a token that the vocabulary lacks takes the next id, whatever it asks for.
  void read_added(const json::array_t& tokens) {
    size_t next_id = vocabulary_.size();
    for (const json& token : tokens) {
      const std::string& content = text_of(token.at("content"));
      if (content.empty()) continue;
      read_id(token.at("id"));
      require(content.size() <= kMaxAddedBytes, "an added token is longer than {} bytes",
              kMaxAddedBytes);
      const int32_t id = find(content) != kNoToken ? find(content) : read_id(next_id++);
      if (!out_.added_ids.try_emplace(content, id).second)
        reject("the added token {} is listed twice", brief(content));
      const AddedTokens::Token flags{id, token.value("single_word", false),
                                     token.value("lstrip", false), token.value("rstrip", false)};
      if (token.value("normalized", !token.value("special", false))) {
        out_.normalized_tokens.add(out_.normalize(content), flags);
      } else {
        out_.raw_tokens.add(content, flags);
      }
      define(id, decoded(content));
    }
  }

  void read_post_processor(const std::string& type, const json& step) {
    if (type == "ByteLevel") return;
    support(out_.frame.begin.empty() && out_.frame.end.empty(), "a second template");
    if (type == "RobertaProcessing") {
      out_.frame = {{read_known_id(step.at("cls").at(1))}, {read_known_id(step.at("sep").at(1))}};
      return;
    }
    support(type == "TemplateProcessing", "the post_processor " + type);
    int texts = 0;
    for (const json& piece : list_of(step.at("single"))) {
      if (piece.contains("Sequence")) {
        ++texts;
        continue;
      }
      std::vector<int32_t>& side = texts == 0 ? out_.frame.begin : out_.frame.end;
      const json& token = step.at("special_tokens").at(text_of(piece.at("SpecialToken").at("id")));
      for (const json& id : list_of(token.at("ids"))) side.push_back(read_known_id(id));
      support(side.size() <= kMaxSteps, fmt::format("a template of over {} tokens", kMaxSteps));
    }
    support(texts == 1, "a template that does not hold the text once");
  }

  int32_t read_known_id(const json& number) const {
    const int32_t id = read_id(number);
    require(id < std::ssize(out_.pieces), "the template's token id {} is not in the vocabulary",
            id);
    return id;
  }

  Pipeline& out_;
  const char* part_ = "";
  Bpe::Definition model_;
  std::unordered_map<std::string_view, int32_t, TextHash> vocabulary_;  // As the file spells it.
  std::vector<Replace> decoders_;
  size_t steps_ = 0;
  size_t growth_ = 1;
};

}  // namespace

std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    append_utf8(spellings[byte], visible ? byte : spare++);
  }
  return spellings;
}

std::shared_ptr<const Pipeline> read_pipeline(std::string_view text, const std::string& source) {
  require(text.size() <= kMaxFileBytes, "{} is larger than {} MB", source, kMaxFileBytes >> 20);
  require(!text.starts_with("version https:"), "{} is a Git LFS pointer; run `git lfs pull`",
          source);
  const json file = parse_json_object(text, source);
  const auto pipeline = std::make_shared<Pipeline>();
  try {
    Reader(*pipeline).read(file);
  } catch (const InputError& error) {
    reject("{}: {}", source, error.what());
  }
  return pipeline;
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
