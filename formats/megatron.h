// The .idx file of a Megatron indexed dataset, version 1. Its .bin holds sequences of token ids end
// to end, and a document is a run of sequences.
//
//   "MMIDIDX\0\0", version u64, type u8, N u64, D u64,
//   N lengths i32, N byte offsets i64, D first sequences i64 from 0 to N, and perhaps N modes i8
//
// Limits: ids are integers, sequences lie in order with no gaps, and every mode is 0, which is
// text. Nothing is allocated, so any size will do.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace switchyard::formats {

class MegatronIndex {
 public:
  // Checks the header against the sizes of both files, in constant time. `bytes` must outlive this.
  MegatronIndex(std::string_view bytes, uint64_t bin_bytes, std::string name);

  // Checks every length and offset. `advance` is called now and then, for a caller to drop pages.
  void check(const std::function<void()>& advance = {}) const;

  int64_t width() const { return width_; }  // Bytes in an id.
  bool is_signed() const { return is_signed_; }
  int64_t num_tokens() const { return num_tokens_; }

  // Visits the first token of each document that starts in [first, last), in order. Even without
  // check(), it stays within that range and within the file.
  void visit_starts(int64_t first, int64_t last, const std::function<void(int64_t)>& visit) const;

 private:
  int64_t length(int64_t sequence) const;
  int64_t offset(int64_t sequence) const;
  int64_t first_sequence(int64_t document) const;
  int64_t first_token(int64_t document) const;

  std::string name_;
  int64_t width_;
  bool is_signed_;
  int64_t num_tokens_;
  int64_t num_sequences_;
  int64_t num_bounds_;  // One more than there are documents.
  std::string_view lengths_;
  std::string_view offsets_;
  std::string_view bounds_;
  std::string_view modes_;
};

}  // namespace switchyard::formats
