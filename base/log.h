// Logs and progress. They go to standard error; standard output is for results.
#pragma once

#include <fmt/format.h>

#include <chrono>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace switchyard::log {

// Every rank but the first is muted, so that a job speaks with one voice.
void set_rank(int64_t rank);
void write_line(std::string_view line);
// For what may happen on one rank alone. It is never muted.
void warn_on_any_rank(std::string_view message);

template <typename... Args>
void info(fmt::format_string<Args...> message, Args&&... args) {
  write_line(fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void warn(fmt::format_string<Args...> message, Args&&... args) {
  write_line("warning: " + fmt::format(message, std::forward<Args>(args)...));
}

std::string with_commas(int64_t number);  // 1,234,567
std::string as_clock(double seconds);     // 4:05, or 1:04:05
// "rank 3", or "ranks 1, 4 and 5". A long list is cut short.
std::string numbered(std::string_view noun, const std::vector<int64_t>& numbers);

// Seconds since 1970, on a clock that machines share.
double wall_time();

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace switchyard::log
