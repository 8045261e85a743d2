// Byte-level BPE, as a Hugging Face tokenizer.json describes it. The byte tokeniser is the case
// with no merges. A file that needs anything else is refused by name.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "data/regex.h"

namespace switchyard::data {

inline constexpr std::string_view kEndOfText = "<|endoftext|>";

// The tokenizer.json in which a byte's id is its value, and kEndOfText, if wanted, is 256.
std::string byte_tokenizer_json(bool with_end_token);

class Tokenizer {
 public:
  // `source` names the file in errors.
  Tokenizer(std::string_view json, const std::string& source);

  std::vector<int32_t> encode(std::string_view text) const;  // `text` must be valid UTF-8.
  // Bytes, which may stop in the middle of a character. Unknown ids give nothing.
  std::string decode(std::span<const int32_t> ids) const;

  int64_t size() const { return std::ssize(pieces_); }  // One more than the largest id.
  std::optional<int32_t> find_added(std::string_view token) const;

 private:
  friend class TokenizerReader;

  struct Merge {
    int32_t rank;
    int32_t result;
  };
  using WordCache = std::unordered_map<std::string, std::vector<int32_t>>;

  static uint64_t pair_key(int32_t left, int32_t right) {
    return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
  }
  void encode_split(std::string_view text, size_t stage, WordCache& cache,
                    std::vector<int32_t>& ids) const;
  std::vector<int32_t> encode_word(std::string_view word) const;

  std::vector<std::string> pieces_;  // Each id's bytes.
  std::unordered_map<std::string, int32_t> ids_;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<uint64_t, Merge> merges_;
  std::vector<std::pair<std::string, int32_t>> added_;  // Longest first.
  std::vector<Regex> splitters_;
  bool normalize_to_nfc_ = false;
  bool whole_words_first_ = false;
};

}  // namespace switchyard::data
