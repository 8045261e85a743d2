// Tokens as corpora hold them, whatever files they came from.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/files.h"

namespace switchyard::data {

// An id, with two marks in its top bits.
using Token = uint32_t;
inline constexpr Token kStartsDocument = 1U << 31;
inline constexpr Token kUnscored = 1U << 30;
inline constexpr Token kIdMask = kUnscored - 1;

// Among examples, a record's first token has both marks. If the record gives further examples,
// each starts with kStartsDocument alone. No first token is scored.
constexpr bool starts_record(Token token) { return (token & ~kIdMask) == ~kIdMask; }

// Hashes of a run of tokens. They are polynomials modulo 2^61 - 1, so those of two runs give that
// of both: the result is the same however the tokens were split into files, chunks or sittings.
struct Digest {
  void append(std::span<const Token> tokens);
  void append(const Digest& other);

  int64_t count = 0;
  uint64_t of_ids = 0;
  uint64_t with_marks = 0;
};

// Threads can share one.
class TokenFile {
 public:
  virtual ~TokenFile() = default;
  virtual void read(int64_t first, std::span<Token> tokens) const = 0;
};

// Files end to end.
class TokenStream {
 public:
  void append(std::shared_ptr<const TokenFile> file, const Digest& digest);
  void append(const TokenStream& other);

  int64_t size() const { return digest_.count; }
  const Digest& digest() const { return digest_; }
  void read(int64_t first, std::span<Token> tokens) const;

 private:
  std::vector<std::shared_ptr<const TokenFile>> files_;
  std::vector<int64_t> ends_;
  Digest digest_;
};

// Takes the pages around a part of `file` out of this process, which would otherwise grow to the
// size of the corpus. They stay in the system's cache.
void release_pages(const MappedFile& file, size_t offset, size_t size);

}  // namespace switchyard::data
