#include "data/tokenizer/tiktoken.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/tokenizer/tokenizer_config.h"
#include "data/tokenizer/tokenizer_json.h"

namespace switchyard::data {
namespace {

constexpr size_t kMaxRankedTokenBytes = 1024;
constexpr int32_t kMaxReservedTokens = 1 << 16;
constexpr int32_t kUnranked = INT32_MAX;

std::vector<std::string> kimi_alternatives() {
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
  const std::string ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  return {R"([\p{Han}]+)",
          lead + upper + "*" + lower + "+" + ending,
          lead + upper + "+" + lower + "*" + ending,
          R"(\p{N}{1,3})",
          R"( ?[^\s\p{L}\p{N}]+[\r\n]*)",
          R"(\s*[\r\n]+)",
          R"(\s+(?!\S))",
          R"(\s+)"};
}

// Empty if `text` is not Base64.
std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t value = kDigits.find(digit);
    if (value == std::string::npos) return {};
    bits = bits << 6 | value;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

// Each line holds a token's bytes in Base64, and its rank, which is also its id.
class RankedTokens {
 public:
  RankedTokens(std::string_view text, const std::string& source) {
    require(!text.starts_with("version https:"), "{} is a Git LFS pointer; run `git lfs pull`",
            source);
    for (text = trimmed(text); !text.empty();) {
      const std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      const std::string_view digits = line.substr(0, line.find(' '));
      std::string token = from_base64(digits);
      const auto rank = static_cast<int32_t>(tokens_.size());
      require(!token.empty() && token.size() <= kMaxRankedTokenBytes &&
                  trimmed(line.substr(digits.size())) == std::to_string(rank),
              "{}:{}: expected a token of at most {} bytes in Base64, and then the rank {}", source,
              rank + 1, kMaxRankedTokenBytes, rank);
      require(ranks_.try_emplace(token, rank).second, "{}:{}: this token is listed twice", source,
              rank + 1);
      tokens_.push_back(std::move(token));
    }
    for (int byte = 0; byte < 256; ++byte) {
      require(ranks_.contains(std::string(1, static_cast<char>(byte))),
              "{} has no token for the byte {}", source, byte);
    }
  }

  const std::vector<std::string>& tokens() const { return tokens_; }

  // tiktoken joins whichever two neighbours make the token of the lowest rank. Wherever that makes
  // `token`, it takes the same steps as it does on `token` alone, so the last of them is the only
  // merge that the token needs. Returns the size of its left half, or 0 if no steps lead there.
  size_t last_join(std::string_view token) const {
    std::vector<size_t> ends;    // Of the parts.
    std::vector<int32_t> joins;  // The rank of each part together with the next.
    const auto rank_of_join = [&](size_t part) {
      const size_t begin = part == 0 ? 0 : ends[part - 1];
      const auto found = ranks_.find(token.substr(begin, ends[part + 1] - begin));
      return found == ranks_.end() ? kUnranked : found->second;
    };
    for (size_t end = 1; end <= token.size(); ++end) ends.push_back(end);
    for (size_t part = 0; part + 1 < ends.size(); ++part) joins.push_back(rank_of_join(part));
    while (joins.size() > 1) {
      const auto best = std::ranges::min_element(joins) - joins.begin();
      if (joins[best] == kUnranked) return 0;
      ends.erase(ends.begin() + best);
      joins.erase(joins.begin() + best);
      if (best > 0) joins[best - 1] = rank_of_join(best - 1);
      if (best < std::ssize(joins)) joins[best] = rank_of_join(best);
    }
    return joins.empty() ? 0 : ends[0];
  }

 private:
  std::vector<std::string> tokens_;
  TokenIds ranks_;
};

nlohmann::json model_of_ranks(const RankedTokens& ranked) {
  const std::array<std::string, 256> spellings = byte_spellings();
  const auto spell = [&](std::string_view bytes) {
    std::string spelling;
    for (const char byte : bytes) spelling += spellings[static_cast<uint8_t>(byte)];
    return spelling;
  };
  nlohmann::json vocabulary = nlohmann::json::object();
  nlohmann::json merges = nlohmann::json::array();
  int32_t id = 0;
  for (const std::string_view token : ranked.tokens()) {
    vocabulary[spell(token)] = id++;
    if (const size_t cut = ranked.last_join(token); cut > 0)
      merges.push_back(spell(token.substr(0, cut)) + " " + spell(token.substr(cut)));
  }
  return {{"type", "BPE"},
          {"ignore_merges", true},
          {"vocab", std::move(vocabulary)},
          {"merges", std::move(merges)}};
}

// The ids between the listed tokens are reserved, under the names that Kimi's module gives them.
nlohmann::json tokens_after_ranks(int32_t first, const nlohmann::json& settings,
                                  const std::string& source) {
  const std::map<int32_t, nlohmann::json> listed = listed_tokens(settings, source);
  const int32_t last = listed.empty() ? -1 : listed.rbegin()->first;
  require(last - first < kMaxReservedTokens,
          "{}: added_tokens_decoder lists the token {}, far beyond the {} of tiktoken.model",
          source, last, first);
  nlohmann::json tokens = nlohmann::json::array();
  for (int32_t id = first; id <= last; ++id) {
    nlohmann::json token = {{"id", id},
                            {"content", fmt::format("<|reserved_token_{}|>", id)},
                            {"special", true},
                            {"normalized", false},
                            {"single_word", false},
                            {"lstrip", false},
                            {"rstrip", false}};
    if (const auto own = listed.find(id); own != listed.end()) {
      token["content"] = own->second["content"];
      token["special"] = own->second.value("special", false);
    }
    tokens.push_back(std::move(token));
  }
  return tokens;
}

}  // namespace

std::string kimi_pattern() { return fmt::to_string(fmt::join(kimi_alternatives(), "|")); }

bool has_kimi_pattern(std::string_view module) {
  return std::ranges::all_of(kimi_alternatives(), [&](const std::string& alternative) {
    return module.find(alternative) != std::string::npos;
  });
}

std::string kimi_tokenizer_json(std::string_view ranks, const std::string& source,
                                const nlohmann::json& settings,
                                const std::string& settings_source) {
  const RankedTokens ranked(ranks, source);
  const nlohmann::json split = {{"type", "Split"},
                                {"pattern", {{"Regex", kimi_pattern()}}},
                                {"behavior", "Isolated"},
                                {"invert", false}};
  auto file = nlohmann::json::parse(byte_tokenizer_json(/*with_end_token=*/false));
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {split, file["pre_tokenizer"]}}};
  file["model"] = model_of_ranks(ranked);
  file["added_tokens"] =
      tokens_after_ranks(static_cast<int32_t>(ranked.tokens().size()), settings, settings_source);
  return file.dump();
}

}  // namespace switchyard::data
