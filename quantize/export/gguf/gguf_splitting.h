// llama.cpp cannot be given a tokeniser's pipeline. It has a few of its own, and a file names one.
#pragma once

#include "base/json.h"

namespace switchyard::quantize::gguf {

struct Splitting {
  enum class Model : uint8_t {
    kByteLevel,  // Merges of bytes, within words.
    kScored,     // Byte-fallback BPE that joins by the scores of tokens, as SentencePiece does.
    kGemma4      // Byte-fallback BPE that follows the merges, within lines.
  };

  Model model = Model::kScored;
  std::string_view name = "default";  // The value of tokenizer.ggml.pre.
  bool takes_whole_words = false;     // As ignore_merges does.
  bool adds_space = false;            // Before a text.
  // llama.cpp cuts even ordinary text differently, so a stray token is no reason to refuse.
  bool is_approximate = false;
  // Where llama.cpp departs from the published tokenisers that it names so.
  std::vector<std::string> caveats;
};

// `file` is a tokenizer.json that data::Tokenizer accepts. Rejects one that has no counterpart.
Splitting find_splitting(const nlohmann::json& file);

}  // namespace switchyard::quantize::gguf
