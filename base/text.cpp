#include "base/text.h"

#include <fnmatch.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/text_decoder.h"

namespace switchyard {
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string read_text(const fs::path& path) {
  std::string text;
  TextDecoder(path).decode(MappedFile(path).bytes(), /*is_last=*/true, text);
  check_text(text, path);
  return text;
}

size_t find_invalid_utf8(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  for (size_t at = 0; at < text.size();) {
    if (uint64_t eight = 0; at + sizeof eight <= text.size()) {
      std::memcpy(&eight, bytes + at, sizeof eight);
      if ((eight & 0x8080'8080'8080'8080) == 0) {
        at += sizeof eight;
        continue;
      }
    }
    utf8proc_int32_t code = 0;
    const auto length =
        bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, text.size() - at, &code);
    if (length < 0) return at;
    at += length;
  }
  return std::string::npos;
}

std::string repair_utf8(std::string_view text) {
  std::string repaired;
  for (size_t at = find_invalid_utf8(text); at != std::string::npos; at = find_invalid_utf8(text)) {
    repaired += text.substr(0, at);
    append_utf8(repaired, 0xFFFD);
    text.remove_prefix(at + 1);
  }
  return repaired.append(text);
}

void append_utf8(std::string& text, char32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code_point), bytes.data());
  text.append(bytes.begin(), bytes.begin() + length);
}

bool matches_part(const std::string& pattern, const std::string& name) {
  return fnmatch(("*" + pattern + "*").c_str(), name.c_str(), 0) == 0;
}

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const auto leaf = [](std::string_view key) { return key.substr(key.rfind('.') + 1); };
  // A key in the wrong section has the right last part, so that part weighs most.
  const auto best = std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    return 4 * edit_distance(leaf(word), leaf(candidate)) + edit_distance(word, candidate) / 2;
  });
  return best == candidates.end() ? "" : *best;
}

}  // namespace switchyard
