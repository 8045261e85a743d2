#include "base/log.h"

#include <fmt/ranges.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <span>

#include "base/stderr.h"
#include "base/terminal.h"

namespace switchyard::log {
namespace {

std::atomic<int64_t> this_rank = 0;

// The line may hold a progress bar.
void print(std::string_view line) {
  const size_t label = line.starts_with("warning") ? line.find(':') + 1 : 0;
  print_verbatim_to_stderr(
      fmt::format("{}{}{}\n", terminal::is_attached() ? terminal::kEraseLine : "",
                  label > 0 ? terminal::paint(terminal::Color::kYellow, line.substr(0, label)) : "",
                  line.substr(label)));
}

}  // namespace

void set_rank(int64_t rank) { this_rank = rank; }

void write_verbatim(std::string_view text) {
  if (this_rank == 0) print(text);
}

void write_line(std::string_view line) { write_verbatim(terminal::printable(line)); }

void warn_on_any_rank(std::string_view message) {
  const int64_t rank = this_rank;
  print(fmt::format("warning{}: {}", rank == 0 ? "" : fmt::format(" on rank {}", rank),
                    terminal::printable(message)));
}

std::string with_commas(int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

std::string as_clock(double seconds) {
  const int64_t s = std::llround(seconds);
  if (s < 3600) return fmt::format("{}:{:02}", s / 60, s % 60);
  return fmt::format("{}:{:02}:{:02}", s / 3600, s / 60 % 60, s % 60);
}

std::string numbered(std::string_view noun, const std::vector<int64_t>& numbers) {
  constexpr size_t kMost = 8;
  if (numbers.size() == 1) return fmt::format("{} {}", noun, numbers[0]);
  const size_t listed = std::min(numbers.size() - 1, kMost);
  const size_t rest = numbers.size() - listed;
  return fmt::format("{}s {} and {}", noun, fmt::join(std::span(numbers).first(listed), ", "),
                     rest == 1 ? std::to_string(numbers.back()) : fmt::format("{} more", rest));
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace switchyard::log
