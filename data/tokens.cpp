#include "data/tokens.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>

namespace switchyard::data {
namespace {

using Wide = __uint128_t;

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;
constexpr uint64_t kBase = 0x0A3B'195F'7C4E'D267;
constexpr size_t kRun = 256;  // Tokens for each reduction.

constexpr uint64_t reduce(Wide x) { return static_cast<uint64_t>(x % kPrime); }

constexpr auto kPowers = [] {
  std::array<uint64_t, kRun + 1> powers{1};
  for (size_t i = 1; i <= kRun; ++i) powers[i] = reduce(Wide{powers[i - 1]} * kBase);
  return powers;
}();

uint64_t power_of_base(int64_t exponent) {
  uint64_t result = 1;
  for (uint64_t square = kBase; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = reduce(Wide{result} * square);
    square = reduce(Wide{square} * square);
  }
  return result;
}

}  // namespace

void Digest::append(std::span<const Token> tokens) {
  count += std::ssize(tokens);
  for (size_t start = 0; start < tokens.size(); start += kRun) {
    const std::span run = tokens.subspan(start, std::min(kRun, tokens.size() - start));
    Wide ids = Wide{of_ids} * kPowers[run.size()];
    Wide marked = Wide{with_marks} * kPowers[run.size()];
    for (size_t i = 0; i < run.size(); ++i) {
      const Wide power = kPowers[run.size() - 1 - i];
      ids += power * (run[i] & kIdMask);
      marked += power * run[i];
    }
    of_ids = reduce(ids);
    with_marks = reduce(marked);
  }
}

void Digest::append(const Digest& other) {
  const Wide shift = power_of_base(other.count);
  count += other.count;
  of_ids = reduce(shift * of_ids + other.of_ids);
  with_marks = reduce(shift * with_marks + other.with_marks);
}

void TokenStream::append(std::shared_ptr<const TokenFile> file, const Digest& digest) {
  digest_.append(digest);
  files_.push_back(std::move(file));
  ends_.push_back(size());
}

void TokenStream::append(const TokenStream& other) {
  files_.insert(files_.end(), other.files_.begin(), other.files_.end());
  for (const int64_t end : other.ends_) ends_.push_back(size() + end);
  digest_.append(other.digest_);
}

void TokenStream::read(int64_t first, std::span<Token> tokens) const {
  while (!tokens.empty()) {
    const size_t file = std::ranges::upper_bound(ends_, first) - ends_.begin();
    const int64_t count = std::min<int64_t>(ends_.at(file) - first, std::ssize(tokens));
    files_[file]->read(first - (file == 0 ? 0 : ends_[file - 1]), tokens.first(count));
    tokens = tokens.subspan(count);
    first += count;
  }
}

void release_pages(const MappedFile& file, size_t offset, size_t size) {
  constexpr size_t kAround = 2 << 20;  // The most that one fault brings in.
  const size_t begin = offset / kAround * kAround - (offset < kAround ? 0 : kAround);
  const size_t end = std::min(offset + size + kAround, file.bytes().size());
  madvise(const_cast<char*>(file.bytes().data()) + begin, end - begin, MADV_DONTNEED);
}

}  // namespace switchyard::data
