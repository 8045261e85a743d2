// What a terminal can show, and what it must not be sent. Logs and pipes get plain lines.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace switchyard::terminal {

inline constexpr const char* kEraseLine = "\033[K";

enum class Color : uint8_t { kRed = 31, kGreen, kYellow, kBlue, kMagenta, kCyan };

bool is_attached();  // To standard error.
// Unchanged without a terminal, or if NO_COLOR is set.
std::string paint(Color color, std::string_view text);

// `text` as a part of one line. Control characters, line separators, the marks that reorder text,
// and bytes that are not UTF-8 are spelt out, as in \n, \x1b and \u202e.
std::string printable(std::string_view text);
// The same, but line feeds and tabs stay.
std::string printable_lines(std::string_view text);

}  // namespace switchyard::terminal
