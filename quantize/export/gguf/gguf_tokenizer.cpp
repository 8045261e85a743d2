#include "quantize/export/gguf/gguf_tokenizer.h"

#include "base/error.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/tokenizer_config.h"
#include "quantize/export/gguf/gguf_splitting.h"

namespace switchyard::quantize::gguf {
namespace {

using nlohmann::json;

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

constexpr const char* kEndKeys[] = {"eos_token_id", "eot_token_id", "eom_token_id"};
// llama.cpp prints no control token, but its parser of Gemma's reasoning and calls must see these.
constexpr std::string_view kPrintedGemmaTokens[] = {
    "<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
    "<|tool_response>", "<tool_response|>", "<|\"|>"};

class Describer {
 public:
  Describer(const models::TokenizerFiles& tokenizer_files, const models::ModelConfig& config)
      : tokenizer_files_(tokenizer_files),
        config_(config),
        tokenizer_(tokenizer_files.vocabulary(config).tokenizer()),
        settings_(tokenizer_files.tokenizer_settings()),
        file_(parse_json_object(
            data::with_configured_pattern(*tokenizer_files.file("tokenizer.json"), settings_),
            "tokenizer.json")),
        splitting_(find_splitting(file_)),
        texts_(config.vocab_size),
        types_(config.vocab_size, kUnused) {}

  DescribedTokenizer describe() && {
    read_vocabulary();
    read_merges();
    for (const json& token : file_.value("added_tokens", json())) read_added(token);
    for (const json& token : settings_.value("added_tokens_decoder", json())) read_added(token);
    if (!is_byte_level()) describe_fallback();
    if (is_scored()) {
      describe_scores();
    } else {
      describe_merges();
    }
    add("pre", std::string(splitting_.name));
    if (is_gemma4()) check_lines();
    check_merging();
    name_unused();
    describe_ends();
    add("tokens", std::move(texts_));
    add("token_type", std::move(types_));
    if (const std::optional<std::string> jinja = tokenizer_files_.chat_template_text())
      out_.metadata.emplace_back("tokenizer.chat_template", *jinja);
    if (const std::optional<std::string> jinja = tokenizer_files_.chat_template_text("tool_use")) {
      out_.metadata.emplace_back("tokenizer.chat_template.tool_use", *jinja);
      out_.metadata.emplace_back("tokenizer.chat_templates", std::vector<std::string>{"tool_use"});
    }
    for (const std::string& caveat : splitting_.caveats)
      out_.warnings.push_back("llama.cpp gives some texts other tokens than we do: " + caveat);
    return std::move(out_);
  }

 private:
  bool is_byte_level() const { return splitting_.model == Splitting::Model::kByteLevel; }
  bool is_scored() const { return splitting_.model == Splitting::Model::kScored; }
  bool is_gemma4() const { return splitting_.model == Splitting::Model::kGemma4; }
  json option(const char* key) const { return file_.at("model").value(key, json()); }

  void add(const std::string& key, formats::GgufValue value) {
    out_.metadata.emplace_back("tokenizer.ggml." + key, std::move(value));
  }

  void add_id(const std::string& key, std::optional<int64_t> id) {
    if (id) add(key, static_cast<uint32_t>(*id));
  }

  // A setting is a token's text, or a section with it.
  std::optional<int64_t> find(const json& token) const {
    const json text = token.is_object() ? token.value("content", json()) : token;
    if (!text.is_string()) return std::nullopt;
    const auto& content = text.get_ref<const std::string&>();
    if (const auto id = tokenizer_.find_added(content)) return id;
    const auto found = bpe_.ids.find(content);
    return found == bpe_.ids.end() ? std::nullopt : std::optional<int64_t>(found->second);
  }

  void define(int64_t id, const std::string& text, TokenType type) {
    if (text.find('\0') != std::string::npos) reject("llama.cpp cannot read the token {:?}", text);
    texts_.at(id) = text;
    types_.at(id) = type;
  }

  void read_vocabulary() {
    bpe_.ids.reserve(texts_.size());
    for (const auto& [text, id] : file_.at("model").at("vocab").items()) {
      define(id, text, kNormal);
      bpe_.ids[text] = id;
    }
  }

  void read_merges() {
    for (const json& merge : file_.at("model").at("merges")) {
      std::string left = merge.is_array() ? merge[0] : merge;
      if (!merge.is_array() && left.starts_with("#version")) continue;
      const std::string right =
          merge.is_array() ? merge[1].get<std::string>() : left.substr(left.find(' ') + 1);
      if (!merge.is_array()) left.resize(left.find(' '));
      bpe_.rules.push_back({bpe_.ids.at(left), bpe_.ids.at(right), bpe_.ids.at(left + right)});
    }
  }

  void read_added(const json& token) {
    const std::string text = token.at("content");
    if (!tokenizer_.find_added(text)) return;
    for (const char* flag : {"single_word", "lstrip", "rstrip"}) {
      require(!token.value(flag, false), "llama.cpp would ignore {} on the added token {:?}", flag,
              text);
    }
    const bool is_special = token.value("special", false);
    // The normaliser then gives the token itself a space in front.
    if (splitting_.adds_space && splitting_.caveats.empty() &&
        token.value("normalized", !is_special))
      splitting_.caveats.push_back(fmt::format("it keeps the space before {:?}", text));
    const bool is_printed = is_gemma4() && std::ranges::count(kPrintedGemmaTokens, text) > 0;
    define(*tokenizer_.find_added(text), text, is_special && !is_printed ? kControl : kUserDefined);
  }

  void describe_merges() {
    std::vector<std::string> merges;
    merges.reserve(bpe_.rules.size());
    for (const data::Bpe::Rule& rule : bpe_.rules)
      merges.push_back(texts_[rule.left] + " " + texts_[rule.right]);
    add("model", std::string(is_gemma4() ? "gemma4" : "gpt2"));
    add("merges", std::move(merges));
  }

  void describe_fallback() {
    for (int byte = 0; byte < 256; ++byte) {
      const std::string text = fmt::format("<0x{:02X}>", byte);
      require(bpe_.ids.contains(text), "llama.cpp needs every byte, but {} is no token", text);
      types_[bpe_.ids.at(text)] = kByte;
    }
    const std::optional<int64_t> unknown = find(option("unk_token"));
    if (unknown) types_[*unknown] = kUnknown;
    add_id("unknown_token_id", unknown);
    add("add_space_prefix", splitting_.adds_space);
  }

  // Here llama.cpp joins whichever two neighbours make the token of the highest score.
  void describe_scores() {
    const int64_t count = std::ssize(bpe_.rules);
    std::vector<float> scores(texts_.size(), static_cast<float>(-count));
    for (int64_t rank = count - 1; rank >= 0; --rank)
      scores[bpe_.rules[rank].result] = static_cast<float>(-rank);
    add("model", std::string("llama"));
    add("scores", std::move(scores));
  }

  // For Gemma, llama.cpp merges each line and each run of line breaks on its own.
  void check_lines() const {
    for (const data::Bpe::Rule& rule : bpe_.rules) {
      if (texts_[rule.left].ends_with('\n') != texts_[rule.right].starts_with('\n')) {
        reject("llama.cpp would not make the token {:?}, since it cuts text at line breaks",
               texts_[rule.result]);
      }
    }
  }

  // Taking whole words, and joining by score, give the ids that the merges give unless there is a
  // token that the merges do not make of its own text.
  void check_merging() const {
    const bool differs_on_words = splitting_.takes_whole_words != (option("ignore_merges") == true);
    if (splitting_.is_approximate || (!is_scored() && !differs_on_words)) return;
    const data::Bpe bpe(bpe_);
    data::WordEncoder encoder(bpe);
    std::vector<int32_t> ids;
    for (int32_t id = 0; id < std::ssize(texts_); ++id) {
      if (types_[id] != kNormal) continue;
      ids.clear();
      encoder.encode(texts_[id], ids);
      if (differs_on_words ? ids != std::vector{id} : ids.size() == 2) {
        reject("llama.cpp would split {:?} differently, since no merges make that token{}",
               texts_[id], differs_on_words ? " and it does not follow ignore_merges" : "");
      }
    }
  }

  // Each row of the embedding needs a text, and no two the same.
  void name_unused() {
    for (size_t id = 0; id < texts_.size(); ++id) {
      if (types_[id] != kUnused) continue;
      texts_[id] = fmt::format("[PAD{}]", id);
      while (find(texts_[id])) texts_[id] += '_';
    }
  }

  std::vector<int64_t> end_tokens() const {
    std::vector<int64_t> ends;
    const auto take = [&](std::optional<int64_t> id) {
      if (id && *id >= 0 && *id < config_.vocab_size && std::ranges::count(ends, *id) == 0)
        ends.push_back(*id);
    };
    for (const int32_t id : tokenizer_.frame().end) take(id);
    take(tokenizer_files_.end_token());
    if (ends.empty() && !config_.end_tokens.empty()) take(config_.end_tokens[0]);
    // A file has room for three, and a tuned model's end of turn comes first among these.
    for (const int64_t id : tokenizer_files_.stop_tokens(config_)) take(id);
    for (const int64_t id : config_.end_tokens) take(id);
    // llama.cpp would otherwise stop at a token of its own choice. No UTF-8 has this byte.
    if (ends.empty()) take(find(is_byte_level() ? "\u00ff" : "<0xFF>"));
    require(!ends.empty(), "llama.cpp needs an eos_token_id");
    return ends;
  }

  void describe_ends() {
    const data::Frame& frame = tokenizer_.frame();
    require(frame.begin.size() <= 1 && frame.end.size() <= 1,
            "llama.cpp puts at most one token at each end of a text, but the post_processor more");
    const std::vector<int64_t> ends = end_tokens();
    for (size_t i = 0; i < std::min(ends.size(), std::size(kEndKeys)); ++i)
      add_id(kEndKeys[i], ends[i]);
    add_id("bos_token_id", frame.begin.empty()
                               ? find(settings_.value("bos_token", json())).value_or(ends[0])
                               : frame.begin[0]);
    add_id("padding_token_id", find(settings_.value("pad_token", json())));
    if (is_gemma4() && frame.begin.empty())
      splitting_.caveats.emplace_back("it always starts a text with the begin token");
    add("add_bos_token", !frame.begin.empty());
    add("add_eos_token", !frame.end.empty());
  }

  const models::TokenizerFiles& tokenizer_files_;
  const models::ModelConfig& config_;
  data::Tokenizer tokenizer_;  // Having read the files, it vouches for their form.
  json settings_;
  json file_;
  Splitting splitting_;
  data::Bpe::Definition bpe_;  // Over the characters that the file spells tokens with.
  std::vector<std::string> texts_;
  std::vector<int32_t> types_;
  DescribedTokenizer out_;
};

}  // namespace

DescribedTokenizer describe_tokenizer(const models::TokenizerFiles& tokenizer_files,
                                      const models::ModelConfig& config) {
  if (tokenizer_files.has_tokenizer()) return Describer(tokenizer_files, config).describe();
  return {{{"tokenizer.ggml.model", std::string("no_vocab")}},
          {"the model has no tokenizer.json, so llama.cpp will take only token ids"}};
}

}  // namespace switchyard::quantize::gguf
