#include "base/deadline.h"

#include <cstdlib>

#include "base/log.h"
#include "base/stderr.h"

namespace switchyard {

Deadline::Deadline(double seconds, std::string awaited, std::string remedy)
    : awaited_(std::move(awaited)),
      thread_(&Deadline::keep_time, this, seconds, std::move(remedy)) {}

Deadline::~Deadline() {
  {
    const std::scoped_lock lock(mutex_);
    met_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Deadline::await(std::string awaited) {
  const std::scoped_lock lock(mutex_);
  worth_logging_ |= awaited != awaited_;
  awaited_ = std::move(awaited);
}

void Deadline::renew() {
  const std::scoped_lock lock(mutex_);
  elapsed_ = 0;
}

void Deadline::keep_time(double seconds, const std::string& remedy) {
  constexpr std::chrono::duration<double> kTick(0.1);
  constexpr double kQuietSeconds = 5;
  std::unique_lock lock(mutex_);
  for (double logged = 0; !wake_.wait_for(lock, kTick, [&] { return met_; });) {
    elapsed_ += kTick.count();
    if (elapsed_ > seconds) {
      print_to_stderr("error: waited {} s for {}; {}\n", seconds, awaited_, remedy);
      std::_Exit(1);
    }
    if (worth_logging_ && elapsed_ > logged + kQuietSeconds) {
      log::info("waiting for {}", awaited_);
      worth_logging_ = false;
      logged = elapsed_;
    }
  }
}

}  // namespace switchyard
