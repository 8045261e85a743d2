#include "data/holdout.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <ranges>

#include "base/error.h"
#include "base/hash.h"

namespace switchyard::data {
namespace {

// The threshold is a quantile of so many hashes, which bounds the memory.
constexpr size_t kMostSampledHashes = 1 << 22;
constexpr const char* kSideNames[] = {"kept", "held_out"};

// A run of tokens that goes to one side: its first token's place there, then its place in the
// source, each as a low and a high half.
using RunWords = std::array<uint32_t, 4>;
constexpr int64_t kWordsPerRun = std::tuple_size_v<RunWords>;

// One side, read through its list of runs.
class SelectedRuns final : public TokenFile {
 public:
  SelectedRuns(TokenStream source, std::shared_ptr<const WordFile> runs, int64_t num_runs)
      : source_(std::move(source)), runs_(std::move(runs)), num_runs_(num_runs) {}

  void read(int64_t first, std::span<Token> tokens) const override {
    const auto starts_by_first = [&](int64_t index) { return run(index).first <= first; };
    int64_t next =
        *std::ranges::partition_point(std::views::iota(int64_t{0}, num_runs_), starts_by_first);
    for (; !tokens.empty(); ++next) {
      const auto [start, in_source] = run(next - 1);
      const int64_t end = next < num_runs_ ? run(next).first : INT64_MAX;
      const int64_t count = std::min(end - first, std::ssize(tokens));
      source_.read(in_source + first - start, tokens.first(count));
      tokens = tokens.subspan(count);
      first += count;
    }
  }

 private:
  std::pair<int64_t, int64_t> run(int64_t index) const {
    RunWords words;
    runs_->read(kWordsPerRun * index, words);
    return {int64_t{words[1]} << 32 | words[0], int64_t{words[3]} << 32 | words[2]};
  }

  TokenStream source_;
  std::shared_ptr<const WordFile> runs_;
  int64_t num_runs_;
};

class SideWriter {
 public:
  explicit SideWriter(const fs::path& path) : writer_(path, {}) {}

  void add(int64_t in_source, const Digest& tokens) {
    if (tokens.count == 0) return;
    if (in_source != end_in_source_) {
      const auto half = [](int64_t number, int shift) {
        return static_cast<uint32_t>(number >> shift);
      };
      writer_.append(RunWords{half(digest_.count, 0), half(digest_.count, 32), half(in_source, 0),
                              half(in_source, 32)});
      ++runs_;
    }
    digest_.append(tokens);
    end_in_source_ = in_source + tokens.count;
  }

  nlohmann::json finish() {
    writer_.finish();
    return {{"runs", runs_}, {"digest", digest_}};
  }

 private:
  WordWriter writer_;
  Digest digest_;
  int64_t runs_ = 0;
  int64_t end_in_source_ = -1;
};

// Calls visit(first, digest) for each stretch of tokens, until it returns false. A stretch starts
// where starts(place, token) holds.
template <typename Starts, typename Visit>
void visit_stretches(const TokenStream& stream, const Starts& starts, const Visit& visit) {
  constexpr int64_t kTokensAtOnce = 1 << 18;
  std::vector<Token> tokens;
  Digest stretch;
  for (int64_t first = 0; first < stream.size(); first += kTokensAtOnce) {
    tokens.resize(std::min(kTokensAtOnce, stream.size() - first));
    stream.read(first, tokens);
    auto begin = tokens.begin();
    for (auto at = begin; at != tokens.end(); ++at) {
      const int64_t place = first + (at - tokens.begin());
      if (place == 0 || !starts(place, *at)) continue;
      stretch.append({std::exchange(begin, at), at});
      if (!visit(place - stretch.count, stretch)) return;
      stretch = {};
    }
    stretch.append({begin, tokens.end()});
  }
  visit(stream.size() - stretch.count, stretch);
}

uint64_t hash_of_ids(const Digest& digest) { return hash_number(digest.of_ids, digest.count); }

void divide_tokens(const TokenStream& tokens, bool holds_examples, double share, SideWriter& kept,
                   SideWriter& held_out, const Cache::Report& report) {
  const auto starts_unit = [&](int64_t /*place*/, Token token) {
    return holds_examples ? starts_record(token) : (token & kStartsDocument) != 0;
  };
  std::vector<uint64_t> hashes;
  visit_stretches(tokens, starts_unit, [&](int64_t /*first*/, const Digest& unit) {
    hashes.push_back(hash_of_ids(unit));
    return hashes.size() < kMostSampledHashes;
  });
  const double wanted = share * static_cast<double>(hashes.size());
  if (!holds_examples && wanted < 1) {
    const int64_t cut = tokens.size() - std::llround(share * static_cast<double>(tokens.size()));
    return visit_stretches(
        tokens, [&](int64_t place, Token) { return place == cut; },
        [&](int64_t first, const Digest& part) {
          (first < cut ? kept : held_out).add(first, part);
          return true;
        });
  }
  const auto last = hashes.begin() + (std::max<int64_t>(std::llround(wanted), 1) - 1);
  std::ranges::nth_element(hashes, last);
  visit_stretches(tokens, starts_unit, [&](int64_t first, const Digest& unit) {
    (hash_of_ids(unit) <= *last ? held_out : kept).add(first, unit);
    if (first >> 20 != (first + unit.count) >> 20) report(first * int64_t{sizeof(Token)});
    return true;
  });
}

}  // namespace

Holdout hold_out(const TokenStream& tokens, bool holds_examples, double share, Cache& cache,
                 const std::string& key) {
  if (tokens.size() == 0) return {};
  const std::string name = Cache::name_for({"holdout", tokens.digest(), holds_examples, share});
  const auto file_of = [&](const char* side) { return fmt::format("{}.{}", name, side); };
  Holdout result;
  const auto load = [&] {
    const nlohmann::json note = cache.read_note(name);
    if (note.is_null()) return false;
    result = {};
    for (const auto& [side, stream] :
         {std::pair(kSideNames[0], &result.kept), {kSideNames[1], &result.held_out}}) {
      const int64_t num_runs = note.at(side).at("runs");
      if (num_runs == 0) continue;
      auto runs = cache.open_words(file_of(side), kWordsPerRun * num_runs);
      if (!runs) return false;
      stream->append(std::make_shared<SelectedRuns>(tokens, std::move(runs), num_runs),
                     note.at(side).at("digest"));
    }
    return true;
  };
  const auto make = [&](const Cache::Report& report) {
    cache.require_writable();
    SideWriter kept(cache.path(file_of(kSideNames[0])));
    SideWriter held_out(cache.path(file_of(kSideNames[1])));
    divide_tokens(tokens, holds_examples, share, kept, held_out, report);
    cache.write_note(name, {{kSideNames[0], kept.finish()}, {kSideNames[1], held_out.finish()}});
    if (!load()) throw JobError(fmt::format("cannot read back {}", cache.path(name).string()));
  };
  cache.complete("splitting " + key, {{name, tokens.size() * int64_t{sizeof(Token)}, load, make}});
  return result;
}

}  // namespace switchyard::data
