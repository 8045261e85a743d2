#include "quantize/export/gguf/gguf_splitting.h"

#include "base/error.h"
#include "data/tokenizer/tiktoken.h"
#include "data/tokenizer/tokenizer_pipeline.h"

namespace switchyard::quantize::gguf {
namespace {

using nlohmann::json;
using Patterns = std::vector<std::string>;

constexpr const char* kSpaceMark = "▁";
constexpr const char* kDigit = R"(\p{N})";
constexpr const char* kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// DeepSeek-V2 lists the cased letters of Unicode in some 80 ranges. Its two ends identify the list.
constexpr std::string_view kCasedLettersStart = R"(\s?[A-Za-zµÀ-ÖØ-öø-ƺ)";
constexpr std::string_view kCasedLettersEnd = "\U0001E900-\U0001E943]+";
constexpr const char* kCasedLetters = R"(\s?[cased letters]+)";

struct Known {
  std::string_view name;
  Patterns patterns;
  bool takes_whole_words = false;
  const char* caveat = nullptr;
  bool is_approximate = false;
};

// The patterns are as the published tokenisers spell them.
std::vector<Known> known_splittings() {
  const std::string ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const std::string digits = R"(\p{N}{1,3})";
  const std::string signs = R"(| ?[^\s\p{L}\p{N}]+)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto words_and = [&](const std::string& number) {
    return ending + "|" + lead + R"(\p{L}+|)" + number + signs + R"([\r\n]*)" + spaces;
  };
  const auto cased_words_and = [&](const std::string& suffix, const std::string& number) {
    return lead + upper + "*" + lower + "+" + suffix + "|" + lead + upper + "+" + lower + "*" +
           suffix + "|" + number + signs + R"([\r\n/]*)" + spaces;
  };
  const char* at_capitals =
      "it may cut words differently at combining marks and at capitals outside ASCII";
  return {
      {"gpt-2", {kGpt2}},
      {"smollm", {kDigit, kGpt2}},
      {"qwen2", {words_and(kDigit)}},
      {"qwen35",
       {ending + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces}},
      // Also GLM's. llama.cpp's glm4 has this pattern, but not every build takes whole words.
      {"llama-bpe", {words_and(digits)}, true},
      {"dbrx", {words_and(digits)}},
      {"gpt-4o", {cased_words_and(ending + "?", digits)}, false, at_capitals},
      {"tekken", {cased_words_and("", kDigit)}, true, at_capitals},
      {"kimi-k2",
       {data::kimi_pattern()},
       false,
       "it does not start a word at a capital, and ends one at a combining mark",
       true},
      {"deepseek-llm",
       {R"([\r\n])", kCasedLetters,
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", R"(\s+$)",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", kDigit}},
      {"deepseek-v3",
       {digits, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+)"
        R"(|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" +
            spaces},
       false,
       "it does not count ~ as a symbol"}};
}

std::vector<json> steps_of(const json& step, const char* list) {
  if (step.is_null()) return {};
  if (step.at("type") != "Sequence") return {step};
  std::vector<json> all;
  for (const json& inner : step.at(list))
    std::ranges::move(steps_of(inner, list), std::back_inserter(all));
  return all;
}

void support(bool ok, std::string_view part, const json& step) {
  require(ok, "llama.cpp would split text differently, since it lacks the {} {}", part,
          step.dump());
}

Patterns patterns_of(const std::vector<json>& steps) {
  Patterns patterns;
  for (const json& step : steps) {
    if (step.at("type") == "ByteLevel") {
      support(!step.value("add_prefix_space", true), "pre_tokenizer", step);
      if (step.value("use_regex", true)) patterns.emplace_back(kGpt2);
    } else if (step.at("type") == "Digits") {
      patterns.emplace_back(step.at("individual_digits") == true ? kDigit : R"(\p{N}+)");
    } else {
      // Each known pattern that stands alone matches all of a text, so nothing would be removed.
      const bool keeps_matches = member(step, "behavior") == "Removed" &&
                                 member(step, "invert") == true && steps.size() == 2 &&
                                 member(steps[1], "use_regex") == false;
      support(step.at("type") == "Split" && (step.at("behavior") == "Isolated" || keeps_matches) &&
                  step.at("pattern").contains("Regex"),
              "pre_tokenizer", step);
      const auto& pattern = step.at("pattern").at("Regex").get_ref<const std::string&>();
      patterns.push_back(data::Replace{"\r", "\\r"}(data::Replace{"\n", "\\n"}(pattern)));
      if (pattern.starts_with(kCasedLettersStart) && pattern.ends_with(kCasedLettersEnd))
        patterns.back() = kCasedLetters;
    }
  }
  return patterns;
}

Splitting byte_level(const json& model, const std::vector<json>& normalizers,
                     const std::vector<json>& steps) {
  Splitting splitting{.model = Splitting::Model::kByteLevel};
  for (const json& step : normalizers) {
    support(step.at("type") == "NFC", "normalizer", step);
    splitting.caveats = {"it does not normalise text to NFC"};
  }
  const Patterns patterns = patterns_of(steps);
  const bool takes_whole_words = model.value("ignore_merges", json()) == true;
  // Each byte is then a token wherever words end. This one also leaves decoded spaces alone.
  if (model.at("merges").empty() && !takes_whole_words) {
    splitting.name = "qwen2";
    return splitting;
  }
  const std::vector<Known> all = known_splittings();
  const Known* best = nullptr;
  for (const Known& known : all) {
    if (known.patterns == patterns && (!best || known.takes_whole_words == takes_whole_words))
      best = &known;
  }
  support(best != nullptr, "pre_tokenizer with the patterns", patterns);
  // MiniMax's tokeniser is GPT-OSS's with NFC. llama.cpp treats the two names alike.
  splitting.name = best->name == "gpt-4o" && !normalizers.empty() ? "minimax-m2" : best->name;
  splitting.is_approximate = best->is_approximate;
  splitting.takes_whole_words = best->takes_whole_words;
  if (best->caveat) splitting.caveats.emplace_back(best->caveat);
  return splitting;
}

// SentencePiece's way: spaces become marks, and the text is not cut into words.
Splitting byte_fallback(const std::vector<json>& normalizers, const std::vector<json>& steps) {
  const json prepend = {{"type", "Prepend"}, {"prepend", kSpaceMark}};
  const json replace = {
      {"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", kSpaceMark}};
  if (steps.empty()) {
    const bool adds_space = normalizers == std::vector{prepend, replace};
    support(adds_space || (normalizers.size() == 1 && normalizers[0] == replace), "normalizer",
            normalizers);
    return {.adds_space = adds_space};
  }
  const json& step = steps[0];
  // Gemma splits at spaces, of which its normaliser has left none.
  if (steps.size() == 1 && normalizers.size() == 1 && normalizers[0] == replace &&
      step.at("type") == "Split" && step.at("pattern") == replace["pattern"] &&
      step.at("behavior") == "MergedWithPrevious")
    return {.model = Splitting::Model::kGemma4, .name = "gemma4"};
  support(normalizers.empty(), "normalizer", normalizers);
  support(steps.size() == 1 && step.at("type") == "Metaspace" &&
              step.at("replacement") == kSpaceMark && step.value("split", json()) == false,
          "pre_tokenizer", steps);
  if (step.value("add_prefix_space", json()) == false ||
      step.value("prepend_scheme", json()) == "never")
    return {};
  return {.adds_space = true,
          .caveats = {"it always adds a space at the start of a text and after an added token"}};
}

}  // namespace

Splitting find_splitting(const json& file) {
  const auto normalizers = steps_of(file.value("normalizer", json()), "normalizers");
  const auto steps = steps_of(file.value("pre_tokenizer", json()), "pretokenizers");
  const json& model = file.at("model");
  if (!steps.empty() && steps.back().at("type") == "ByteLevel")
    return byte_level(model, normalizers, steps);
  require(model.value("byte_fallback", json()) == true,
          "llama.cpp needs a tokeniser with ByteLevel or with byte_fallback");
  return byte_fallback(normalizers, steps);
}

}  // namespace switchyard::quantize::gguf
