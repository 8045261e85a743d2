#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace switchyard {

inline constexpr int kBadInputStatus = 2;

// A mistake in what the user supplied. The command prints it and exits with kBadInputStatus.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A failure that every rank reaches at the same point, so that one message serves them all.
class JobError : public std::runtime_error {
 public:
  explicit JobError(const std::string& message, int status = 1)
      : std::runtime_error(message), status_(status) {}

  int status() const { return status_; }

 private:
  int status_;
};

template <typename... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

// The arguments are evaluated even when `ok` holds: in a loop, test first and call reject().
template <typename... Args>
void require(bool ok, fmt::format_string<Args...> message, Args&&... args) {
  if (!ok) reject(message, std::forward<Args>(args)...);
}

// The cause alone: LibTorch appends a stack trace to what().
inline std::string first_line(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace switchyard
