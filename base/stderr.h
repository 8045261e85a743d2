// Standard error. Messages quote users' files, so all that goes there is made printable, unless a
// function's name says that it is verbatim.
#pragma once

#include <fmt/format.h>

#include <cstdio>

#include "base/terminal.h"

namespace switchyard {

// Unlike fmt::print, it ignores a failed write: a job whose terminal has closed must still save.
inline void print_verbatim_to_stderr(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stderr);
}

// Only `message` can end a line or hold a control code; the arguments cannot.
template <typename... Args>
void print_to_stderr(fmt::format_string<Args...> message, Args&&... args) {
  const auto shown = []<typename T>(const T& argument) {
    if constexpr (std::is_convertible_v<T, std::string_view>) {
      return terminal::printable(argument);
    } else {
      return argument;
    }
  };
  print_verbatim_to_stderr(
      fmt::format(fmt::runtime(fmt::string_view(message)), shown(std::forward<Args>(args))...));
}

namespace log {

// As write_line, for text with the program's own colours or line feeds. Whatever it quotes must
// have been through terminal::printable.
void write_verbatim(std::string_view text);

}  // namespace log
}  // namespace switchyard
