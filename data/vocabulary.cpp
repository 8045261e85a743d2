#include "data/vocabulary.h"

#include "base/hash.h"

namespace switchyard::data {

Frame Vocabulary::frame() const {
  Frame frame = tokenizer().frame();
  if (end_token && (frame.end.empty() || frame.end.back() != *end_token))
    frame.end.push_back(*end_token);
  return frame;
}

uint64_t Vocabulary::fingerprint() const {
  return hash_number(end_token.value_or(-1), tokenizer().fingerprint());
}

}  // namespace switchyard::data
