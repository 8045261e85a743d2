#include "formats/npy_layout.h"
#include "fuzz/target.h"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace switchyard;
  return fuzz::run(data, size, [](std::string_view file) {
    const formats::NpyLayout layout = formats::parse_npy(file, "file");
    fuzz::expect(layout.offset + layout.count * layout.width == file.size(),
                 "the values fill the file");
    const std::string again = formats::npy_header(layout).append(file.substr(layout.offset));
    fuzz::expect(formats::parse_npy(again, "file").count == layout.count,
                 "what we write reads back");
  });
}
