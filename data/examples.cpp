#include "data/examples.h"

#include "base/error.h"

namespace switchyard::data {

ExampleEncoder::ExampleEncoder(const Vocabulary& vocabulary)
    : vocabulary_(vocabulary), frame_(vocabulary.frame()), encoder_(vocabulary.tokenizer()) {}

Example ExampleEncoder::completion(std::string_view prompt, std::string_view completion) {
  Example example{frame_.begin, {}};
  encoder_.encode(prompt, example.ids);
  example.scored.resize(example.ids.size(), 0);
  encoder_.encode(completion, example.ids, true);
  example.ids.insert(example.ids.end(), frame_.end.begin(), frame_.end.end());
  example.scored.resize(example.ids.size(), 1);
  return example;
}

Example ExampleEncoder::chat(const Json&, const Json&, size_t) {
  vocabulary_.chat_template();
  reject("chat is not supported yet");
}

}  // namespace switchyard::data
