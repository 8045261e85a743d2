// A Megatron .idx file, after eight bytes that give the size of its .bin.
#include <cstring>

#include "formats/megatron.h"
#include "fuzz/target.h"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace switchyard;
  return fuzz::run(data, size, [](std::string_view bytes) {
    uint64_t bin_bytes = 0;
    if (bytes.size() < sizeof bin_bytes) return;
    std::memcpy(&bin_bytes, bytes.data(), sizeof bin_bytes);
    const formats::MegatronIndex index(bytes.substr(sizeof bin_bytes), bin_bytes, "idx");
    const int64_t last = index.num_tokens();
    // A restart looks documents up without checking the tables again.
    for (const int64_t first : {int64_t{0}, last / 2}) {
      index.visit_starts(first, last, [&](int64_t start) {
        fuzz::expect(start >= first && start < last, "starts are in range");
      });
    }
    index.check();
    int64_t previous = -1;
    index.visit_starts(0, last, [&](int64_t start) {
      fuzz::expect(previous < 0 ? start == 0 : start >= previous, "starts rise from 0");
      previous = start;
    });
    fuzz::expect(last == 0 || previous >= 0, "tokens belong to a document");
  });
}
