#include "base/terminal.h"

#include <fmt/format.h>
#include <unistd.h>

#include "base/process.h"

namespace switchyard::terminal {

bool is_attached() { return isatty(STDERR_FILENO) != 0 && environment("TERM") != "dumb"; }

std::string paint(Color color, std::string_view text) {
  if (!is_attached() || environment("NO_COLOR")) return std::string(text);
  return fmt::format("\033[{}m{}\033[0m", static_cast<int>(color), text);
}

}  // namespace switchyard::terminal
