#include "base/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.h"

namespace switchyard {
namespace {

size_t line_at(std::string_view text, size_t offset) {
  return 1 + std::ranges::count(text.substr(0, offset), '\n');
}

std::string from_utf16(std::string_view bytes, const fs::path& path) {
  const size_t high = bytes[0] == '\xFE' ? 0 : 1;
  const auto unit = [&](size_t at) -> char32_t {
    return static_cast<uint8_t>(bytes[at + high]) << 8 | static_cast<uint8_t>(bytes[at + 1 - high]);
  };
  require(bytes.size() % 2 == 0, "{}: the UTF-16 text ends in half a character", path.string());
  std::string text;
  for (size_t at = 2; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 2 < bytes.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10) + (unit(at) & 0x3FF);
    } else if (code >> 11 == 0x1B) {
      reject("{}:{}: invalid UTF-16", path.string(), line_at(text, text.size()));
    }
    append_utf8(text, code);
  }
  return text;
}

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
  const MappedFile file(path);
  std::string_view bytes = file.bytes();
  const bool utf16 = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.remove_prefix(3);
  std::string text = utf16 ? from_utf16(bytes, path) : std::string(bytes);
  if (const size_t at = find_invalid_utf8(text); at != std::string::npos) {
    reject("{}:{}: byte 0x{:02X} is not UTF-8; save the file as UTF-8", path.string(),
           line_at(text, at), static_cast<uint8_t>(text[at]));
  }
  if (const size_t at = text.find('\0'); at != std::string::npos) {
    reject("{}:{}: a NUL byte, so this is not text, or is UTF-16 without a byte-order mark",
           path.string(), line_at(text, at));
  }
  return text;
}

size_t find_invalid_utf8(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  for (size_t at = 0; at < text.size();) {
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

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const auto leaf = [](std::string_view key) { return key.substr(key.rfind('.') + 1); };
  // A key in the wrong section has the right last part, so that part weighs most.
  const auto best = std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    return 4 * edit_distance(leaf(word), leaf(candidate)) + edit_distance(word, candidate) / 2;
  });
  return best == candidates.end() ? "" : *best;
}

}  // namespace switchyard
