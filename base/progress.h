#pragma once

#include <cstdint>
#include <string>

#include "base/log.h"

namespace switchyard {

// Shows the way through some bytes, or another `unit`: as a bar on a terminal, and otherwise as a
// line now and then. Work that ends at once shows nothing.
class Progress {
 public:
  Progress(std::string label, int64_t total, std::string unit = {});
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void set(int64_t done);
  void finish();  // Logs the size and the time taken.
  bool was_shown() const { return shown_; }

 private:
  std::string as_amount(double amount) const;

  std::string label_;
  std::string unit_;
  int64_t total_;
  bool on_terminal_;
  log::Stopwatch watch_;
  double next_time_;
  // The rate is measured from the first report, since resumed work starts with a jump.
  int64_t first_done_ = -1;
  double first_time_ = 0;
  bool shown_ = false;
  bool has_bar_ = false;
};

}  // namespace switchyard
