// A checkpoint's manifest. One that is accepted must be safe to read by, and survive being written.
#include "trainer/manifest.h"

#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace switchyard::trainer;
  Manifest manifest;
  try {
    manifest = parse_manifest({reinterpret_cast<const char*>(data), size}, "manifest.json");
  } catch (const switchyard::InputError&) {
    return 0;
  }
  for (const SavedFile& file : manifest.files) {
    for (const SavedSlice& slice : file.slices) {
      if (slice.count > 4096) continue;  // Its walk would only be slow.
      const Slice whole = Slice::whole(slice.tensor, slice.shape);
      int64_t seen = 0;
      for_each_overlap(slice, whole, [&](int64_t from, int64_t to, int64_t count) {
        if (from != seen || to < 0 || to + count > whole.count) std::abort();
        seen += count;
      });
      if (seen != slice.count || slice.offset + 4 * seen > file.bytes) std::abort();
    }
  }
  if (parse_manifest(to_text(manifest), "the copy").files.size() != manifest.files.size())
    std::abort();
  return 0;
}
