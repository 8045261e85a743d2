// All of a Corpus but its tensors.
#pragma once

#include "data/mix.h"
#include "data/packing.h"
#include "data/sample_order.h"
#include "data/source_tokens.h"

namespace switchyard::data {

// Windows are numbered source by source: first those of its documents, then those of its examples.
class Windows {
 public:
  Windows() = default;
  Windows(std::span<const Source> sources, const Vocabulary& vocabulary, int64_t seq_len,
          const std::string& key, const CorpusSettings& settings);

  Windows as_running_text(int64_t seq_len, const std::string& key) const;
  const std::shared_ptr<const Windows>& held_out() const { return held_out_; }  // Or null.

  int64_t size() const { return size_; }
  int64_t seq_len() const { return seq_len_; }
  int64_t num_tokens() const;
  uint64_t fingerprint() const;
  bool has_examples() const;
  bool isolates_documents() const;
  int64_t window_of(int64_t sample, const SampleOrder& order) const;

  // Fills `tokens`, which has room for seq_len + 1, and returns how many are not padding. Only
  // documents that are isolated have their start marked. A window past the last is all padding.
  int64_t read(int64_t window, std::span<Token> tokens) const;

  std::string describe(double num_samples) const;
  std::string show(int64_t window, const Tokenizer* tokenizer) const;

 private:
  struct Part {
    std::string name;
    double share;
    SourceTokens tokens;
    Packing packing;
    int64_t first_window;
    int64_t document_windows;

    int64_t num_tokens() const { return tokens.documents.size() + tokens.examples.size(); }
    int64_t size() const { return document_windows + packing.counts().windows; }
  };

  void pack(Part& part, Cache& cache, const std::string& key) const;
  void account_for_losses(const Part& part, const std::string& key,
                          const CorpusSettings& settings) const;
  void split_off(double share, Cache& cache, const std::string& key);
  void number_windows(const std::string& key);

  std::vector<Part> parts_;
  Mix mix_;
  int64_t seq_len_ = 0;
  int64_t size_ = 0;
  bool isolates_text_ = false;
  bool isolates_examples_ = false;
  bool truncates_ = false;
  std::shared_ptr<const Windows> held_out_;
};

}  // namespace switchyard::data
