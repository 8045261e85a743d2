#include "data/windows.h"

#include <numeric>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"

namespace switchyard::data {
namespace {

using log::with_commas;

double percent(int64_t part, int64_t whole) { return 100.0 * part / std::max<int64_t>(whole, 1); }

std::string quote(std::span<const Token> tokens, const Tokenizer* tokenizer) {
  std::vector<int32_t> ids;
  for (const Token token : tokens) ids.push_back(static_cast<int32_t>(token & kIdMask));
  if (tokenizer == nullptr) return fmt::format("{}", ids);
  return nlohmann::json(repair_utf8(tokenizer->decode(ids))).dump();
}

}  // namespace

Windows::Windows(std::span<const Source> sources, const Vocabulary& vocabulary, int64_t seq_len,
                 const std::string& key, const CorpusSettings& settings)
    : seq_len_(seq_len),
      isolates_text_(settings.isolate_documents.value_or(false)),
      isolates_examples_(settings.isolate_documents.value_or(true)) {
  require(!sources.empty() && !sources[0].patterns.empty(), "{} names no file", key);
  std::vector<double> weights;
  for (const Source& source : sources) weights.push_back(source.weight);
  mix_ = Mix(weights);
  const double total_weight = std::accumulate(weights.begin(), weights.end(), 0.0);
  Cache cache(settings.cache_dir);
  try {
    std::vector<SourceTokens> tokens = read_sources(sources, vocabulary, settings, cache, key);
    for (size_t i = 0; i < sources.size(); ++i) {
      Part& part = parts_.emplace_back(Part{fmt::to_string(fmt::join(sources[i].patterns, ", ")),
                                            weights[i] / total_weight, std::move(tokens[i])});
      if (part.tokens.examples.size() == 0) continue;
      part.packing = Packing(part.tokens.examples, seq_len + 1, cache, key);
    }
  } catch (const InputError& error) {
    reject("{}: {}", key, error.what());
  }
  number_windows(key);
  for (const Part& part : parts_) warn_of_losses(part, key);
}

void Windows::number_windows(const std::string& key) {
  size_ = 0;
  for (Part& part : parts_) {
    part.first_window = size_;
    part.document_windows = std::max<int64_t>(part.tokens.documents.size() - 1, 0) / seq_len_;
    size_ += part.size();
    const Packing::Counts& counts = part.packing.counts();
    if (part.size() > 0) continue;
    require(
        counts.cut_off == 0,
        "{} ({}) has no record with a scored token among its first {}; raise the sequence length",
        key, part.name, seq_len_ + 1);
    require(counts.unscored == 0, "{} ({}) has no record with an assistant turn to score", key,
            part.name);
    reject("{} ({}) has {} tokens, but one sequence of length {} needs {}", key, part.name,
           part.num_tokens(), seq_len_, seq_len_ + 1);
  }
}

void Windows::warn_of_losses(const Part& part, const std::string& key) const {
  const Packing::Counts& counts = part.packing.counts();
  const std::string name = fmt::format("{} ({})", key, part.name);
  if (const int64_t too_long = counts.truncated + counts.cut_off; too_long > 0) {
    log::warn("{}: {} of {} records are truncated to fit a sequence of length {}{}", name,
              with_commas(too_long), with_commas(counts.examples), seq_len_,
              counts.cut_off == 0 ? ""
                                  : fmt::format("; {} of them then have nothing to score, and are "
                                                "left out",
                                                with_commas(counts.cut_off)));
  }
  if (counts.unscored > 0) {
    log::warn("{}: {} of {} records have no assistant turn to score, and are left out", name,
              with_commas(counts.unscored), with_commas(counts.examples));
  }
  if (part.tokens.documents.size() > 0 && part.document_windows == 0) {
    log::warn("{}: its {} tokens of plain text do not fill a sequence, and are left out", name,
              with_commas(part.tokens.documents.size()));
  }
}

Windows Windows::as_running_text(int64_t seq_len, const std::string& key) const {
  Windows other = *this;
  other.seq_len_ = seq_len;
  other.isolates_text_ = false;
  for (Part& part : other.parts_) {
    part.tokens.documents.append(std::exchange(part.tokens.examples, {}));
    part.packing = {};
  }
  other.number_windows(key);
  return other;
}

int64_t Windows::num_tokens() const {
  int64_t count = 0;
  for (const Part& part : parts_) count += part.num_tokens();
  return count;
}

// Checkpoints hold it, so it must stay the same in later releases.
uint64_t Windows::fingerprint() const {
  uint64_t hash = mix_.fingerprint();
  const auto add = [&](uint64_t number) { hash = hash_number(number, hash); };
  for (const Part& part : parts_) {
    const Digest& documents = part.tokens.documents.digest();
    const Digest& examples = part.tokens.examples.digest();
    add(documents.count);
    add(isolates_text_ ? documents.with_marks : documents.of_ids);
    add(examples.count);
    add(examples.with_marks);
    add(examples.count > 0 && isolates_examples_);
  }
  return hash;
}

bool Windows::has_examples() const {
  return std::ranges::any_of(parts_,
                             [](const Part& part) { return part.tokens.examples.size() > 0; });
}

bool Windows::isolates_documents() const {
  return isolates_text_ || (isolates_examples_ && has_examples());
}

int64_t Windows::window_of(int64_t sample, const SampleOrder& order) const {
  if (parts_.size() == 1) return order.window(sample);
  const auto [source, count] = mix_.turn(sample);
  const Part& part = parts_[source];
  return part.first_window + order.of_source(source, part.size()).window(count);
}

int64_t Windows::read(int64_t window, std::span<Token> tokens) const {
  std::ranges::fill(tokens, kUnscored);
  if (window >= size_) return 0;
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, window, {}, &Part::first_window));
  const int64_t index = window - part.first_window;
  if (index < part.document_windows) {
    part.tokens.documents.read(index * seq_len_, tokens);
    for (Token& token : tokens) token &= isolates_text_ ? ~kUnscored : kIdMask;
    return std::ssize(tokens);
  }
  const auto [first, size] = part.packing.window(index - part.document_windows);
  part.tokens.examples.read(first, tokens.first(size));
  if (size < std::ssize(tokens)) tokens[size] |= kStartsDocument;
  if (!isolates_examples_) {
    for (Token& token : tokens) token &= ~kStartsDocument;
  }
  return size;
}

std::string Windows::describe(double num_samples) const {
  std::string text;
  for (const Part& part : parts_) {
    const Packing::Counts& counts = part.packing.counts();
    if (parts_.size() == 1 && counts.examples == 0) break;
    text += fmt::format("\n  {}: {} tokens", part.name, with_commas(part.num_tokens()));
    if (parts_.size() > 1) {
      text += fmt::format(", {:.3g}% of the samples, {:.2f} passes", 100 * part.share,
                          num_samples * part.share / part.size());
    }
    if (counts.examples == 0) continue;
    const int64_t room = counts.windows * (seq_len_ + 1);
    text +=
        fmt::format(", {} records in {} sequences, {} truncated, {} scored tokens, {:.0f}% padding",
                    with_commas(counts.examples), with_commas(counts.windows),
                    with_commas(counts.truncated + counts.cut_off), with_commas(counts.scored),
                    percent(room - counts.tokens, room));
  }
  return text;
}

std::string Windows::show(int64_t window, const Tokenizer* tokenizer) const {
  std::vector<Token> tokens(seq_len_ + 1);
  tokens.resize(read(window, tokens));
  if (tokens.empty()) return "";
  tokens[0] = (tokens[0] & kIdMask) | kUnscored;  // It is no input's label.
  std::string text;
  for (auto run = tokens.begin(); run != tokens.end();) {
    const auto end = std::find_if(run + 1, tokens.end(), [&](Token token) {
      return (token & ~kIdMask) != (*run & kUnscored);
    });
    if ((*run & kStartsDocument) != 0) text += "  attention starts anew\n";
    text += fmt::format("  {:<8}{:>6}  {}\n", (*run & kUnscored) != 0 ? "context" : "scored",
                        end - run, quote({run, end}, tokenizer));
    run = end;
  }
  if (const int64_t padding = seq_len_ + 1 - std::ssize(tokens); padding > 0) {
    text += fmt::format("  {:<8}{:>6}\n", "padding", padding);
  }
  return text;
}

}  // namespace switchyard::data
