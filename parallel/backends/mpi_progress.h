// Open MPI moves data only while some thread calls it. This one does while the others compute.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace switchyard::parallel {

// The thread shares its cores with the computation. So it polls only while it has work, and sleeps
// between polls unless they move data. It touches no other thread's requests, and needs MPI to
// be running with MPI_THREAD_MULTIPLE.
class MpiProgress {
 public:
  MpiProgress() : thread_(&MpiProgress::run, this) {}
  MpiProgress(const MpiProgress&) = delete;
  MpiProgress& operator=(const MpiProgress&) = delete;
  ~MpiProgress() { stop(); }

  // These count the operations that are in flight with no thread waiting for them.
  void add_operation();
  void remove_operation();

  // Must come before MPI_Finalize.
  void stop();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t operations_ = 0;
  bool is_idle_ = false;
  bool is_stopped_ = false;
  std::thread thread_;
};

}  // namespace switchyard::parallel
