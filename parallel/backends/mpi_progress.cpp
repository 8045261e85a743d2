#include "parallel/backends/mpi_progress.h"

#include <mpi.h>

#include <chrono>
#include <ctime>

namespace switchyard::parallel {
namespace {

// A 10 Gbit/s link takes about this long to fill a socket's buffers.
constexpr std::chrono::milliseconds kPollInterval{1};
// MPI does not say whether a call moved data, but one that finds none takes a few microseconds.
constexpr std::chrono::microseconds kLongestEmptyPoll{10};

std::chrono::nanoseconds cpu_time_of_thread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// Testing an unfinished request advances all of the process's operations, over every transport.
// This is a receive that no message matches.
class Poller {
 public:
  Poller() { MPI_Irecv(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_SELF, &request_); }
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller() {
    MPI_Cancel(&request_);
    MPI_Request_free(&request_);
  }

  // Returns whether it seems to have moved data.
  bool poll() {
    const auto start = cpu_time_of_thread();
    int done = 0;
    MPI_Test(&request_, &done, MPI_STATUS_IGNORE);
    return cpu_time_of_thread() - start > kLongestEmptyPoll;
  }

 private:
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace

void MpiProgress::add_operation() {
  const std::scoped_lock lock(mutex_);
  ++operations_;
  if (is_idle_) changed_.notify_one();
}

void MpiProgress::remove_operation() {
  const std::scoped_lock lock(mutex_);
  --operations_;
}

void MpiProgress::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void MpiProgress::run() {
  // Even an empty poll can be slow, under a sanitizer or with many peers. This bounds what is lost.
  constexpr int kMostPollsInARow = 32;
  Poller poller;
  for (std::unique_lock lock(mutex_); !is_stopped_;) {
    is_idle_ = true;
    changed_.wait(lock, [&] { return is_stopped_ || operations_ > 0; });
    is_idle_ = false;
    // Many operations are waited for as soon as they start, and need no help.
    changed_.wait_for(lock, kPollInterval, [&] { return is_stopped_; });
    bool is_moving = true;
    for (int polls = 0; is_moving && operations_ > 0 && polls < kMostPollsInARow; ++polls) {
      lock.unlock();
      is_moving = poller.poll();
      lock.lock();
    }
  }
}

}  // namespace switchyard::parallel
