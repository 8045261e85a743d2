#pragma once

#include <fmt/format.h>

#include <cstdio>

namespace switchyard {

// Unlike fmt::print, it ignores a failed write: a job whose terminal has closed must still save.
template <typename... Args>
void print_to_stderr(fmt::format_string<Args...> message, Args&&... args) {
  const std::string text = fmt::format(message, std::forward<Args>(args)...);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace switchyard
