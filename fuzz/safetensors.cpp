#include "formats/safetensors_layout.h"
#include "fuzz/target.h"

namespace switchyard::fuzz {
namespace {

void parse(std::string_view file) {
  for (const formats::StoredTensor& tensor : formats::parse_safetensors(file, "file")) {
    expect(tensor.offset <= file.size() && tensor.bytes <= file.size() - tensor.offset,
           "a tensor lies within the file");
    int64_t count = 1;
    for (const int64_t size : tensor.shape) count *= size;
    expect(count >= 0 && static_cast<size_t>(count) <= tensor.bytes, "its bytes hold its shape");
  }
}

// Few mutations keep a header's length right, so the first line is also tried as a header.
void parse_l2_normalized(std::string_view input) {
  const uint64_t length = std::min(input.find('\n'), input.size());
  parse(std::string(reinterpret_cast<const char*>(&length), sizeof length).append(input));
}

}  // namespace
}  // namespace switchyard::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace switchyard::fuzz;
  run(data, size, parse);
  return run(data, size, parse_l2_normalized);
}
