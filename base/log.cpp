#include "base/log.h"

#include <atomic>
#include <cmath>
#include <cstdio>

namespace switchyard::log {
namespace {
std::atomic<bool> is_muted = false;
}

void set_muted(bool muted) { is_muted = muted; }

void write_line(std::string_view line) {
  if (!is_muted) fmt::print(stderr, "{}\n", line);
}

std::string with_commas(int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

std::string as_clock(double seconds) {
  const int64_t s = std::llround(seconds);
  if (s < 3600) return fmt::format("{}:{:02}", s / 60, s % 60);
  return fmt::format("{}:{:02}:{:02}", s / 3600, s / 60 % 60, s % 60);
}

}  // namespace switchyard::log
