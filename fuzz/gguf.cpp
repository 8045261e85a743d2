#include "formats/gguf_layout.h"
#include "fuzz/target.h"

namespace switchyard::fuzz {
namespace {

void parse(std::string_view file) {
  for (const formats::GgufEntry& entry : formats::parse_gguf(file, "file")) {
    expect(entry.bytes() >= 0 && entry.offset <= file.size() &&
               static_cast<size_t>(entry.bytes()) <= file.size() - entry.offset,
           "a tensor lies within the file");
  }
}

// Random bytes seldom make a header, so they are also laid over a sound file.
void parse_over_a_sound_file(std::string_view changes) {
  std::string file = formats::gguf_header(
      {{"name", std::string("a")},
       {"ids", std::vector{1, 2}},
       {"words", std::vector<std::string>{"b"}}},
      {{"norm", formats::kGgufF32, {8}}, {"matrix", formats::kGgufQ40, {16, 32}}});
  file.append(8 * 4 + 16 * 18, 0);
  for (size_t i = 0; i < std::min(file.size(), changes.size()); ++i)
    file[i] = static_cast<char>(file[i] ^ changes[i]);
  parse(file);
}

}  // namespace
}  // namespace switchyard::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace switchyard::fuzz;
  run(data, size, parse);
  return run(data, size, parse_over_a_sound_file);
}
