#include "data/corpus.h"

#include "data/windows.h"

namespace switchyard::data {

Corpus::Corpus() : windows_(std::make_shared<Windows>()) {}

Corpus::Corpus(const std::vector<std::string>& patterns, const Vocabulary& vocabulary,
               int64_t seq_len, const std::string& key, const CorpusSettings& settings)
    : Corpus(mix(std::array{Source{patterns}}, vocabulary, seq_len, key, settings)) {}

Corpus Corpus::mix(std::span<const Source> sources, const Vocabulary& vocabulary, int64_t seq_len,
                   const std::string& key, const CorpusSettings& settings) {
  Corpus corpus;
  corpus.windows_ = std::make_shared<Windows>(sources, vocabulary, seq_len, key, settings);
  return corpus;
}

Corpus Corpus::with_seq_len(int64_t seq_len, const std::string& key) const {
  Corpus other;
  other.windows_ = std::make_shared<Windows>(windows_->as_running_text(seq_len, key));
  return other;
}

std::optional<Corpus> Corpus::held_out() const {
  if (!windows_->held_out()) return std::nullopt;
  Corpus other;
  other.windows_ = windows_->held_out();
  return other;
}

int64_t Corpus::num_tokens() const { return windows_->num_tokens(); }
int64_t Corpus::seq_len() const { return windows_->seq_len(); }
int64_t Corpus::num_windows() const { return windows_->size(); }
bool Corpus::isolates_documents() const { return windows_->isolates_documents(); }
uint64_t Corpus::fingerprint() const { return windows_->fingerprint(); }

int64_t Corpus::window_of(int64_t sample, const SampleOrder& order) const {
  return windows_->window_of(sample, order);
}

Batch Corpus::batch(std::span<const int64_t> windows, at::Device device) const {
  const auto on_host = [&] {
    return at::empty({std::ssize(windows), seq_len()},
                     at::TensorOptions(at::kCPU).dtype(at::kLong));
  };
  const Batch batch{on_host(), on_host(), on_host()};
  const Tensor lengths_B1 = at::empty({std::ssize(windows), 1}, batch.inputs_BS.options());
  std::vector<Token> tokens(seq_len() + 1);
  for (int64_t row = 0; row < std::ssize(windows); ++row) {
    lengths_B1.accessor<int64_t, 2>()[row][0] = windows_->read(windows[row], tokens);
    auto inputs = batch.inputs_BS.accessor<int64_t, 2>()[row];
    auto labels = batch.labels_BS.accessor<int64_t, 2>()[row];
    auto positions = batch.positions_BS.accessor<int64_t, 2>()[row];
    for (int64_t i = 0; i + 1 < std::ssize(tokens); ++i) {
      inputs[i] = tokens[i] & kIdMask;
      labels[i] = (tokens[i + 1] & kUnscored) != 0 ? kIgnoredLabel : tokens[i + 1] & kIdMask;
      positions[i] = i == 0 || (tokens[i] & kStartsDocument) != 0 ? 0 : positions[i - 1] + 1;
    }
  }
  return {batch.inputs_BS.to(device), batch.labels_BS.to(device),
          isolates_documents() ? batch.positions_BS : Tensor(),
          windows_->has_examples() ? (at::arange(seq_len()) < lengths_B1).to(device) : Tensor()};
}

std::string Corpus::describe_sources(double num_samples) const {
  return windows_->describe(num_samples);
}

std::string Corpus::show(int64_t window, const Tokenizer* tokenizer) const {
  return windows_->show(window, tokenizer);
}

}  // namespace switchyard::data
