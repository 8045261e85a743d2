#include "base/stop_signals.h"

#include <fmt/format.h>

#include <atomic>
#include <ctime>
#include <map>

namespace switchyard {
namespace {

constexpr std::array kSignals{SIGTERM, SIGINT, SIGUSR1};

std::atomic<int> first_signal = 0;
std::atomic<double> first_time = 0;
static_assert(std::atomic<double>::is_always_lock_free);

// It may run on any thread, and on two at once.
void note(int number) {
  timespec clock{};
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const double now = static_cast<double>(clock.tv_sec) + 1e-9 * static_cast<double>(clock.tv_nsec);
  if (double first = 0; first_time.compare_exchange_strong(first, now)) {
    first_signal = number;
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C ends a `tee` of the log too.
  } else if (now - first > kSecondsOfOneSignal) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

}  // namespace

std::string signal_name(int number) {
  static const std::map<int, const char*> names = {
      {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGKILL, "SIGKILL"},
      {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"}, {SIGPIPE, "SIGPIPE"},
      {SIGTERM, "SIGTERM"}};
  return names.contains(number) ? names.at(number) : fmt::format("signal {}", number);
}

StopSignals::StopSignals() {
  first_signal = 0;
  first_time = 0;
  struct sigaction action{};
  action.sa_handler = note;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &before_[i]);
}

StopSignals::~StopSignals() {
  if (received() != 0) return;  // Its echo must not change the status that we are leaving with.
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before_[i], nullptr);
}

int StopSignals::received() { return first_signal; }

}  // namespace switchyard
