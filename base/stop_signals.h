#pragma once

#include <array>
#include <csignal>
#include <string>

namespace switchyard {

// The exit status of a job that a signal stopped with its work saved: sysexits.h's "try again".
inline constexpr int kSavedStatus = 75;

// A scheduler signals the launcher and its ranks, and the launcher passes its own on. So signals
// this close together are one request.
inline constexpr double kSecondsOfOneSignal = 1;

std::string signal_name(int number);  // "SIGTERM"

// While this lives, the first SIGTERM, SIGINT or SIGUSR1 is only noted. A later one ends the
// process as it usually would. A process has one at a time.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  static int received();  // 0 if none has been.

 private:
  std::array<struct sigaction, 3> before_{};
};

}  // namespace switchyard
