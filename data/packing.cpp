#include "data/packing.h"

#include <array>

#include "base/error.h"

namespace switchyard::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Packing::Counts, windows, records, too_long, cut_off, unscored,
                                   tokens, scored)

namespace {

// The low and high halves of the first token's place, then the size.
using WindowWords = std::array<uint32_t, 3>;
constexpr int64_t kWordsPerWindow = std::tuple_size_v<WindowWords>;
constexpr int64_t kTokensPerRead = 1 << 18;

class Packer {
 public:
  Packer(const fs::path& path, int64_t window_size, bool truncates)
      : writer_(path, {}), window_size_(window_size), truncates_(truncates) {}

  void add(Token token) {
    if ((token & kStartsDocument) != 0) end_example();
    if (starts_record(token)) end_record();
    if ((token & ~kIdMask) == 0) ++(example_.size < window_size_ ? scored_ : scored_beyond_);
    ++example_.size;
  }

  Packing::Counts finish() {
    end_example();
    end_record();
    end_window();
    writer_.finish();
    return counts_;
  }

 private:
  void end_example() {
    if (example_.size == 0) return;
    const int64_t size = std::min(example_.size, window_size_);
    const bool is_too_long = size < example_.size && scored_ + scored_beyond_ > 0;
    const bool is_used = scored_ > 0 && (truncates_ || !is_too_long);
    if (!is_used || window_.size + size > window_size_) end_window();
    if (is_used) {
      if (window_.size == 0) window_.first = example_.first;
      window_.size += size;
      counts_.tokens += size;
      counts_.scored += scored_;
    }
    record_ = {true, record_.is_too_long || is_too_long, record_.is_used || is_used};
    example_ = {example_.first + example_.size, 0};
    scored_ = scored_beyond_ = 0;
  }

  void end_record() {
    const auto [has_begun, is_too_long, is_used] = std::exchange(record_, {});
    if (!has_begun) return;
    ++counts_.records;
    counts_.too_long += is_too_long;
    if (!is_used) ++(is_too_long ? counts_.cut_off : counts_.unscored);
  }

  void end_window() {
    if (window_.size == 0) return;
    writer_.append(WindowWords{static_cast<uint32_t>(window_.first),
                               static_cast<uint32_t>(window_.first >> 32),
                               static_cast<uint32_t>(window_.size)});
    ++counts_.windows;
    window_ = {};
  }

  WordWriter writer_;
  int64_t window_size_;
  bool truncates_;
  Packing::Counts counts_;
  struct {
    bool has_begun;
    bool is_too_long;
    bool is_used;
  } record_{};
  Packing::Window window_{};
  Packing::Window example_{};
  int64_t scored_ = 0;
  int64_t scored_beyond_ = 0;
};

}  // namespace

Packing::Packing(const TokenStream& examples, int64_t window_size, bool truncates, Cache& cache,
                 const std::string& key) {
  const std::string name = Cache::name_for({"packing", examples.digest(), window_size, truncates});
  const std::string file = name + ".windows";
  const auto load = [&] {
    const nlohmann::json note = cache.read_note(name);
    if (note.is_null()) return false;
    counts_ = note;
    windows_ = cache.open_words(file, kWordsPerWindow * counts_.windows);
    return windows_ || counts_.windows == 0;
  };
  const auto make = [&](const Cache::Report& report) {
    cache.require_writable();
    Packer packer(cache.path(file), window_size, truncates);
    std::vector<Token> tokens;
    for (int64_t first = 0; first < examples.size(); first += kTokensPerRead) {
      tokens.resize(std::min(kTokensPerRead, examples.size() - first));
      examples.read(first, tokens);
      for (const Token token : tokens) packer.add(token);
      report(first * sizeof(Token));
    }
    cache.write_note(name, packer.finish());
    if (!load()) throw JobError(fmt::format("cannot read back {}", cache.path(file).string()));
  };
  cache.complete("packing " + key, {{name, examples.size() * int64_t{sizeof(Token)}, load, make}});
}

Packing::Window Packing::window(int64_t index) const {
  WindowWords words;
  windows_->read(kWordsPerWindow * index, words);
  return {int64_t{words[1]} << 32 | words[0], words[2]};
}

}  // namespace switchyard::data
