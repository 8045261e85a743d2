// What standard error can show. Logs and pipes get plain lines.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace switchyard::terminal {

inline constexpr const char* kEraseLine = "\033[K";

enum class Color : uint8_t { kRed = 31, kGreen, kYellow, kBlue, kMagenta, kCyan };

bool is_attached();
// Unchanged without a terminal, or if NO_COLOR is set.
std::string paint(Color color, std::string_view text);

}  // namespace switchyard::terminal
