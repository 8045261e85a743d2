#include "data/tokenizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <queue>
#include <stdexcept>

namespace switchyard::data {
namespace {

std::string to_nfc(std::string_view text) {
  utf8proc_uint8_t* result = nullptr;
  const auto length =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &result, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  if (length < 0) throw std::runtime_error(utf8proc_errmsg(length));
  std::string normal(reinterpret_cast<const char*>(result), length);
  std::free(result);
  return normal;
}

}  // namespace

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  WordCache cache;
  const auto encode_plain = [&](std::string_view plain) {
    if (plain.empty()) return;
    encode_split(normalize_to_nfc_ ? std::string_view(to_nfc(plain)) : plain, 0, cache, ids);
  };
  std::array<bool, 256> starts_added{};
  for (const auto& [token, id] : added_) starts_added[static_cast<uint8_t>(token[0])] = true;
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!starts_added[static_cast<uint8_t>(text[at])]) continue;
    const auto found = std::ranges::find_if(
        added_, [&](const auto& added) { return text.substr(at).starts_with(added.first); });
    if (found == added_.end()) continue;
    encode_plain(text.substr(done, at - done));
    ids.push_back(found->second);
    done = at + found->first.size();
    at = done - 1;
  }
  encode_plain(text.substr(done));
  return ids;
}

void Tokenizer::encode_split(std::string_view text, size_t stage, WordCache& cache,
                             std::vector<int32_t>& ids) const {
  if (merges_.empty() && !whole_words_first_) {
    for (const char byte : text) ids.push_back(byte_ids_[static_cast<uint8_t>(byte)]);
  } else if (stage < splitters_.size()) {
    splitters_[stage].split(
        text, [&](std::string_view piece) { encode_split(piece, stage + 1, cache, ids); });
  } else {
    if (cache.size() > 1 << 20) cache.clear();
    const auto [entry, is_new] = cache.try_emplace(std::string(text));
    if (is_new) entry->second = encode_word(text);
    ids.insert(ids.end(), entry->second.begin(), entry->second.end());
  }
}

// Always merges the lowest-ranked pair, leftmost first. A heap keeps a long word at n log n.
std::vector<int32_t> Tokenizer::encode_word(std::string_view word) const {
  if (whole_words_first_) {
    if (const auto whole = ids_.find(std::string(word)); whole != ids_.end())
      return {whole->second};
  }
  constexpr int32_t kGone = -1;
  struct Symbol {
    int32_t id;
    int64_t previous;
    int64_t next;
  };
  const int64_t count = std::ssize(word);
  std::vector<Symbol> symbols;
  symbols.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    symbols.push_back({byte_ids_[static_cast<uint8_t>(word[i])], i - 1, i + 1});
  }
  const auto merge_at = [&](int64_t left) -> const Merge* {
    if (left < 0 || symbols[left].id == kGone || symbols[left].next == count) return nullptr;
    const auto found = merges_.find(pair_key(symbols[left].id, symbols[symbols[left].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using Candidate = std::pair<int32_t, int64_t>;  // Rank and position.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](int64_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };
  for (int64_t i = 0; i < count; ++i) offer(i);
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // A neighbour has merged since.
    Symbol& right = symbols[symbols[left].next];
    right.id = kGone;
    symbols[left].id = merge->result;
    symbols[left].next = right.next;
    if (right.next < count) symbols[right.next].previous = left;
    offer(symbols[left].previous);
    offer(left);
  }
  std::vector<int32_t> ids;
  for (int64_t i = 0; i < count; i = symbols[i].next) ids.push_back(symbols[i].id);
  return ids;
}

size_t Tokenizer::last_cut(std::string_view head) const {
  const auto is_letter = [](char c) { return c >= 'a' && c <= 'z'; };
  for (size_t at = head.size(); at > 2; --at) {
    if (is_letter(head[at - 3]) && head[at - 2] == ' ' && is_letter(head[at - 1])) return at - 2;
  }
  return 0;
}

void Encoder::encode(std::string_view text, std::vector<int32_t>& ids, bool /*after_cut*/) {
  const std::vector<int32_t> own = tokenizer_->encode(text);
  ids.insert(ids.end(), own.begin(), own.end());
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) {
    if (id >= 0 && id < size()) text += pieces_[id];
  }
  return text;
}

std::optional<int32_t> Tokenizer::find_added(std::string_view token) const {
  const auto found =
      std::ranges::find_if(added_, [&](const auto& added) { return added.first == token; });
  return found == added_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace switchyard::data
