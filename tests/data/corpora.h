// A fixture and helpers for tests that read corpora.
#pragma once

#include <zlib.h>

#include <random>

#include "data/corpus.h"
#include "tests/support.h"

namespace switchyard::test::corpora {

using data::Corpus;
using nlohmann::json;
using Ids = std::vector<int64_t>;

inline constexpr int kEnd = 256;

inline const data::Tokenizer& byte_tokenizer() {
  static const data::Tokenizer tokenizer(data::byte_tokenizer_json(true), "bytes");
  return tokenizer;
}

// Each string is a document.
inline Ids ids_of(const std::vector<std::string>& documents) {
  Ids ids;
  for (const std::string& text : documents) {
    for (const unsigned char byte : text) ids.push_back(byte);
    ids.push_back(kEnd);
  }
  return ids;
}

inline Ids flat_ids(const Tensor& x) {
  const Tensor flat = x.flatten().contiguous();
  return {flat.const_data_ptr<int64_t>(), flat.const_data_ptr<int64_t>() + flat.numel()};
}

inline Ids stream_of(const Corpus& corpus) {
  const data::Batch all = corpus.with_seq_len(corpus.num_tokens() - 1, "").batch(Ids{0});
  return flat_ids(at::cat({all.inputs_BS.narrow(1, 0, 1), all.labels_BS}, 1));
}

inline data::Batch all_windows(const Corpus& corpus) {
  return corpus.batch(flat_ids(at::arange(corpus.num_windows())));
}

// A row for each window. The end token is $, an ignored label is a dot, and padding is ~.
inline std::vector<std::string> spell(const Tensor& ids_BS) {
  std::vector<std::string> rows;
  for (const Tensor& ids_S : ids_BS.unbind()) {
    std::string& row = rows.emplace_back();
    for (const int64_t id : flat_ids(ids_S)) row += id == kEnd ? '$' : id < 0 ? '.' : id ? id : '~';
  }
  return rows;
}

inline std::string as_lines(const std::vector<std::string>& documents,
                            const std::string& end = "\n") {
  std::string text;
  for (const std::string& document : documents) text += json{{"text", document}}.dump() + end;
  return text;
}

inline std::vector<std::string> random_documents(int count, uint32_t seed) {
  const std::vector<std::string> pieces = {"a", "word ", " ", "\n", "\r\n", "\"", "\\", "{",
                                           "}", "[",     "]", ",",  "é",    "語", "😀", "\t"};
  std::mt19937 random(seed);
  std::vector<std::string> documents(count, "x");
  for (std::string& text : documents) {
    for (uint32_t left = random() % 60; left > 0; --left) text += pieces[random() % pieces.size()];
  }
  return documents;
}

inline std::string completions(const std::vector<std::pair<std::string, std::string>>& pairs) {
  std::string text;
  for (const auto& [prompt, completion] : pairs) {
    text += json{{"prompt", prompt}, {"completion", completion}}.dump() + "\n";
  }
  return text;
}

inline std::string gzip(const std::string& text) {
  const Scratch scratch;
  gzFile file = gzopen((scratch / "t").c_str(), "wb");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return std::string(MappedFile(scratch / "t").bytes());
}

inline std::string log_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  const std::string outcome = rejection(action);
  return ::testing::internal::GetCapturedStderr() + outcome;
}

class Corpora : public ::testing::Test {
 protected:
  Corpus open(const std::vector<std::string>& files, int64_t seq_len = 2) const {
    return {files, vocabulary, seq_len, "data.train", settings};
  }
  std::vector<fs::path> cached(const std::string& extension) const {
    return expand_glob(scratch / "cache" / ("*" + extension));
  }

  Scratch scratch;
  data::Vocabulary vocabulary{257, kEnd, byte_tokenizer};
  data::CorpusSettings settings{.cache_dir = scratch / "cache"};
};

}  // namespace switchyard::test::corpora
