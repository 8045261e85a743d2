#include "base/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "base/stderr.h"
#include "base/terminal.h"

namespace switchyard {
namespace {

constexpr int64_t kRoomForFigures = 48;
constexpr const char* kLineUp = "\033[A";  // Undoes the newline that ends a line of the log.

std::string as_size(double bytes) {
  if (bytes < 1e6) return fmt::format("{:.1f} kB", bytes / 1e3);
  return bytes < 1e9 ? fmt::format("{:.1f} MB", bytes / 1e6)
                     : fmt::format("{:.1f} GB", bytes / 1e9);
}

int64_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string label, int64_t total, std::string unit)
    : label_(std::move(label)),
      unit_(std::move(unit)),
      total_(std::max<int64_t>(total, 1)),
      on_terminal_(terminal::is_attached()),
      next_time_(on_terminal_ ? 0.3 : 2) {}

Progress::~Progress() {
  if (has_bar_) std::fputs(terminal::kEraseLine, stderr);
}

std::string Progress::as_amount(double amount) const {
  return unit_.empty() ? as_size(amount) : log::with_commas(std::llround(amount)) + " " + unit_;
}

void Progress::set(int64_t done) {
  const double now = watch_.seconds();
  if (first_done_ <= 0) {
    first_done_ = done;
    first_time_ = now;
  }
  if (now < next_time_) return;
  next_time_ = now + (on_terminal_ ? 0.2 : std::clamp(now / 4, 5.0, 60.0));
  const double fraction = std::min(static_cast<double>(done) / total_, 1.0);
  std::string state = fmt::format("{:.0f}% of {}", 100 * fraction, as_amount(total_));
  if (done > first_done_) {
    const double rate = static_cast<double>(done - first_done_) / (now - first_time_);
    if (rate >= 10) state += fmt::format("  {}/s", as_amount(rate));
    state += "  left: " + log::as_clock((1 - fraction) * total_ / rate);
  }
  shown_ = true;
  if (!on_terminal_) return log::info("{}: {}", label_, state);
  const int64_t columns = terminal_width() - 1;
  const auto width = std::clamp<int64_t>(
      columns - std::ssize(label_) - 2 * std::ssize(unit_) - kRoomForFigures, 5, 40);
  const std::string filled(static_cast<size_t>(fraction * width), '#');
  const std::string line = fmt::format("{} [{:{}}] {}", label_, filled, width, state);
  log::write_verbatim(fmt::format("{:.{}}{}", terminal::printable(line), columns, kLineUp));
  has_bar_ = true;
}

void Progress::finish() {
  has_bar_ = false;
  log::info("{}: {} in {}", label_, as_amount(total_), log::as_clock(watch_.seconds()));
}

}  // namespace switchyard
