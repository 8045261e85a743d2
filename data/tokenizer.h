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

// The ids before and after a text's own.
struct Frame {
  std::vector<int32_t> begin;
  std::vector<int32_t> end;
};

// Immutable, so threads can share one.
class Tokenizer {
 public:
  // `source` names the file in errors.
  Tokenizer(std::string_view json, const std::string& source);

  // Without the template's tokens. `text` must be valid UTF-8. For many texts, keep an Encoder.
  std::vector<int32_t> encode(std::string_view text) const;
  // Bytes, which may stop in the middle of a character. Unknown ids give nothing.
  std::string decode(std::span<const int32_t> ids) const;

  int64_t size() const { return std::ssize(pieces_); }  // One more than the largest id.
  std::optional<int32_t> find_added(std::string_view token) const;
  // What the file's template puts around a text.
  const Frame& frame() const { return frame_; }
  uint64_t fingerprint() const { return fingerprint_; }  // Of all that decides the ids.

  // The last offset at which a text that starts with `head` can be cut, so that the two parts
  // together give the ids of the whole, whatever follows `head`. It is 0 if there is none: read
  // more and ask again. `head` may end in the middle of a character.
  size_t last_cut(std::string_view head) const;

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
  Frame frame_;
  uint64_t fingerprint_ = 0;
};

// One thread's working memory: at most a few tens of MB of remembered words.
class Encoder {
 public:
  explicit Encoder(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {}

  // Appends the ids of `text`, which must be valid UTF-8. `after_cut` says that it follows a cut
  // that Tokenizer::last_cut() gave, and so is not a text's start.
  void encode(std::string_view text, std::vector<int32_t>& ids, bool after_cut = false);

 private:
  const Tokenizer* tokenizer_;
};

}  // namespace switchyard::data
