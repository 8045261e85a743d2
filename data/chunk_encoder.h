#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/chunks.h"
#include "data/tokens.h"
#include "data/vocabulary.h"

namespace switchyard::data {

struct EncodedChunk {
  std::vector<Token> documents;
  std::vector<Token> examples;  // From chat and completion records, in which only a part is scored.
};

// The fields of a record that matter, with `text_field` first.
std::vector<std::string> record_fields(const std::string& text_field);

// One thread's means of turning chunks into tokens. A bad record is rejected with its line.
class ChunkEncoder {
 public:
  // The arguments must outlive this.
  ChunkEncoder(const Vocabulary& vocabulary, const Frame& frame, const std::string& text_field);
  ~ChunkEncoder();

  EncodedChunk encode(Chunk& chunk);  // It pads the chunk's text.

 private:
  class Implementation;  // Keeps simdjson, which is slow to compile, out of this header.
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace switchyard::data
