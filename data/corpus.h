#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <optional>
#include <span>

#include "data/vocabulary.h"

namespace switchyard::data {

using at::Tensor;

inline constexpr int64_t kIgnoredLabel = -100;

struct Batch {
  Tensor inputs_BS;
  Tensor labels_BS;
  // Where documents are isolated, each input's place in its document, from 0 at the start of each
  // document and window. Otherwise undefined.
  Tensor positions_BS;
};

// Files as one stream t of tokens, cut into windows: window i has inputs t[iS, iS + S) and labels
// one token further on. A text file is one document; a .npy file holds token ids, and stays on
// disk.
class Corpus {
 public:
  // Rejects missing and empty files, ids outside the vocabulary, and less than one window.
  // `key` names the option that the patterns came from.
  Corpus(const std::vector<std::string>& patterns, const Vocabulary& vocabulary, int64_t seq_len,
         const std::string& key);

  // The same tokens, cut into other windows.
  Corpus with_seq_len(int64_t seq_len, const std::string& key) const;

  int64_t num_tokens() const { return ends_.back(); }
  int64_t seq_len() const { return seq_len_; }
  int64_t num_windows() const { return (num_tokens() - 1) / seq_len_; }
  uint64_t fingerprint() const { return fingerprint_; }  // Of the ids, whatever held them.

  // A window past the last one is filler, with every label ignored.
  Batch batch(std::span<const int64_t> windows, at::Device device = at::kCPU) const;

 private:
  void append(const Tensor& ids, int64_t vocab_size, const std::string& file);
  void require_a_window(const std::string& key) const;

  int64_t seq_len_;
  std::vector<Tensor> files_;
  std::vector<int64_t> ends_;
  uint64_t fingerprint_ = 0;
};

}  // namespace switchyard::data
