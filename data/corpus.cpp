#include "data/corpus.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "formats/mapped_tensor.h"
#include "formats/npy.h"

namespace switchyard::data {
namespace {

// Reading these as text would train on their syntax without a word of warning.
constexpr std::string_view kNotText[] = {".arrow", ".bin",   ".bz2",    ".gz",  ".idx",
                                         ".json",  ".jsonl", ".ndjson", ".npz", ".parquet",
                                         ".xz",    ".zip",   ".zst"};

Tensor read_ids(const fs::path& path, const Vocabulary& vocabulary) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  if (extension == ".npy") return formats::read_npy(path);
  require(std::ranges::count(kNotText, extension) == 0,
          "{}: {} files are not supported yet; use plain text, or token ids in a .npy",
          path.string(), extension);
  const std::string text = read_text(path);
  require(!text.empty(), "{} is empty", path.string());
  std::vector<int32_t> ids = vocabulary.tokenizer().encode(text);
  if (vocabulary.end_token) ids.push_back(*vocabulary.end_token);
  return at::tensor(ids, at::kInt);
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& patterns, const Vocabulary& vocabulary,
               int64_t seq_len, const std::string& key)
    : seq_len_(seq_len) {
  require(!patterns.empty(), "{} names no file", key);
  try {
    for (const std::string& pattern : patterns) {
      for (const fs::path& path : expand_glob(pattern)) {
        append(read_ids(path, vocabulary), vocabulary.size, path);
      }
    }
  } catch (const InputError& error) {
    reject("{}: {}", key, error.what());
  }
  require_a_window(fmt::format("{} ({})", key, fmt::join(patterns, ", ")));
}

Corpus Corpus::with_seq_len(int64_t seq_len, const std::string& key) const {
  Corpus other = *this;
  other.seq_len_ = seq_len;
  other.require_a_window(key);
  return other;
}

void Corpus::require_a_window(const std::string& key) const {
  require(num_windows() > 0, "{} has {} tokens, but one sequence of length {} needs {}", key,
          num_tokens(), seq_len_, seq_len_ + 1);
}

void Corpus::append(const Tensor& ids, int64_t vocab_size, const std::string& file) {
  require(ids.numel() > 0, "{} is empty", file);
  constexpr int64_t kChunk = 1 << 20;
  for (int64_t start = 0; start < ids.numel(); start += kChunk) {
    const Tensor chunk = ids.slice(0, start, start + kChunk).to(at::kLong);
    const auto [lowest, highest] = chunk.aminmax();
    if (lowest.item<int64_t>() < 0 || highest.item<int64_t>() >= vocab_size) {
      const auto at = ((chunk < 0) | (chunk >= vocab_size)).nonzero()[0].item<int64_t>();
      reject("{} has token id {} at position {}, outside the model's vocab_size = {}", file,
             chunk[at].item<int64_t>(), start + at, vocab_size);
    }
    fingerprint_ = hash_bytes(formats::bytes_of(chunk), fingerprint_);
  }
  ends_.push_back((ends_.empty() ? 0 : ends_.back()) + ids.numel());
  files_.push_back(ids);
}

Batch Corpus::batch(std::span<const int64_t> windows, at::Device device) const {
  const Tensor tokens = at::zeros({std::ssize(windows), seq_len_ + 1}, at::kLong);
  const Tensor is_filler = at::zeros({std::ssize(windows), 1}, at::kBool);
  for (int64_t row = 0; row < std::ssize(windows); ++row) {
    if (windows[row] >= num_windows()) {
      is_filler[row].fill_(true);
      continue;
    }
    for (int64_t filled = 0; filled <= seq_len_;) {
      const int64_t position = windows[row] * seq_len_ + filled;
      const auto file = std::ranges::upper_bound(ends_, position) - ends_.begin();
      const int64_t left = ends_[file] - position;
      const int64_t count = std::min(left, seq_len_ + 1 - filled);
      tokens[row].narrow(0, filled, count).copy_(files_[file].narrow(0, -left, count));
      filled += count;
    }
  }
  return {tokens.narrow(1, 0, seq_len_).contiguous().to(device),
          tokens.narrow(1, 1, seq_len_).masked_fill(is_filler, kIgnoredLabel).to(device)};
}

}  // namespace switchyard::data
