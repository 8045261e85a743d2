#include "base/terminal.h"

#include <fmt/format.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/process.h"

namespace switchyard::terminal {
namespace {

bool acts_on_the_display(utf8proc_int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  const bool reorders = (0x202A <= code && code <= 0x202E) || (0x2066 <= code && code <= 0x2069);
  return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP || reorders;
}

std::string escape_byte(unsigned char byte) {
  if (byte == '\n') return "\\n";
  if (byte == '\r') return "\\r";
  return byte == '\t' ? "\\t" : fmt::format("\\x{:02x}", byte);
}

std::string escape_all_but(std::string_view kept, std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                         std::ssize(text), &code);
    if (length > 0 && (!acts_on_the_display(code) || kept.find(text[0]) != std::string::npos)) {
      shown += text.substr(0, length);
    } else {
      shown += length > 1 ? fmt::format("\\u{:04x}", code) : escape_byte(text[0]);
    }
    text.remove_prefix(length > 0 ? length : 1);
  }
  return shown;
}

}  // namespace

bool is_attached() { return isatty(STDERR_FILENO) != 0 && environment("TERM") != "dumb"; }

std::string paint(Color color, std::string_view text) {
  if (!is_attached() || environment("NO_COLOR")) return std::string(text);
  return fmt::format("\033[{}m{}\033[0m", static_cast<int>(color), text);
}

std::string printable(std::string_view text) { return escape_all_but("", text); }

std::string printable_lines(std::string_view text) { return escape_all_but("\n\t", text); }

}  // namespace switchyard::terminal
