#pragma once

#include <ATen/ATen.h>

#include <span>

#include "data/corpus_settings.h"
#include "data/vocabulary.h"

namespace switchyard::data {

using at::Tensor;

class SampleOrder;
class Windows;

inline constexpr int64_t kIgnoredLabel = -100;

struct Batch {
  Tensor inputs_BS;
  Tensor labels_BS;
  // Where documents are isolated, each input's place in its document, from 0 at the start of each
  // document and window. Padding is a document of its own. Otherwise undefined. It stays on the
  // host, where attention reads the documents' bounds.
  Tensor positions_BS;
  // Where records are packed whole, which inputs are not padding. Otherwise undefined.
  Tensor is_token_BS;
};

// Files as windows of tokens, which stay on disk. A source's documents form one stream t: window i
// has inputs t[iS, iS + S) and labels one token further on. Its chat and completion records are
// packed whole into further windows. Copies are cheap, and threads can share one.
class Corpus {
 public:
  Corpus();  // Holds nothing.
  // Tokenises what the cache lacks. Rejects bad, missing and empty files, ids outside the
  // vocabulary, and less than one window. `key` names the option that the patterns came from.
  Corpus(const std::vector<std::string>& patterns, const Vocabulary& vocabulary, int64_t seq_len,
         const std::string& key, const CorpusSettings& settings = {});
  static Corpus mix(std::span<const Source> sources, const Vocabulary& vocabulary, int64_t seq_len,
                    const std::string& key, const CorpusSettings& settings = {});

  // The same tokens as running text, cut into other windows: none is padded, isolated or unscored.
  Corpus with_seq_len(int64_t seq_len, const std::string& key) const;
  // What `validation_split` kept out of this corpus, if it was set.
  std::optional<Corpus> held_out() const;

  int64_t num_tokens() const;
  int64_t seq_len() const;
  int64_t num_windows() const;
  bool isolates_documents() const;
  // Of the ids, which are scored, where attention stops and the weights, whatever files held them.
  uint64_t fingerprint() const;

  // The window of a job's n-th sample. `order` is over num_windows().
  int64_t window_of(int64_t sample, const SampleOrder& order) const;
  // A window past the last one is filler, with every label ignored.
  Batch batch(std::span<const int64_t> windows, at::Device device = at::kCPU) const;

  // For each source of a mix or with records, a newline and what so many samples take from it.
  std::string describe_sources(double num_samples) const;
  // A line for each run of tokens that is scored or not: as text, or with no tokeniser as ids.
  std::string show(int64_t window, const Tokenizer* tokenizer) const;

 private:
  std::shared_ptr<const Windows> windows_;
};

}  // namespace switchyard::data
