#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace switchyard {

// A time limit for calls that have none, or that never return once their peer has frozen. If it
// passes, the process prints "error: waited N s for AWAITED; REMEDY" and exits with status 1. Time
// for which the process itself is suspended does not count.
class Deadline {
 public:
  Deadline(double seconds, std::string awaited, std::string remedy);
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;
  ~Deadline();

  // Changes what is awaited. Such a wait is also logged once it has lasted a few seconds.
  void await(std::string awaited);
  void renew();  // Starts the time again.

 private:
  void keep_time(double seconds, const std::string& remedy);

  std::mutex mutex_;
  std::condition_variable wake_;
  std::string awaited_;
  double elapsed_ = 0;
  bool worth_logging_ = false;
  bool met_ = false;
  std::thread thread_;
};

}  // namespace switchyard
