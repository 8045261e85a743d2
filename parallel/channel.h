// What the copies of a Group share: its back end, and the waiting for it.
#pragma once

#include <deque>
#include <map>

#include "parallel/fabric.h"
#include "parallel/group.h"

namespace switchyard::parallel {

class Watchdog;

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  static constexpr int64_t kEveryone = -1;

  Channel() = default;  // One rank.
  // `members` are ranks of the job. The watchdog limits waits if they are `timed`.
  Channel(BackendPtr backend, std::vector<int64_t> members, std::shared_ptr<Watchdog> watchdog,
          bool timed);

  int64_t rank() const { return backend_ ? backend_->getRank() : 0; }
  int64_t size() const { return backend_ ? backend_->getSize() : 1; }
  bool works_in_background() const { return backend_ && backend_->getBackendName() != "mpi"; }

  // Begins an operation that needs the member `peer`, or kEveryone. Messages call it `name`.
  Pending start(const char* name, int64_t peer,
                const std::function<WorkPtr(c10d::Backend&)>& begin) const;

  // No back end carries a message from a rank to itself.
  Pending send_to_self(const Tensor& bytes, int tag);
  Pending receive_from_self(const Tensor& bytes, int tag);

 private:
  struct Mailbox {
    void deliver();

    std::deque<Tensor> sent;
    std::deque<Tensor> expected;
    int64_t delivered = 0;
  };

  BackendPtr backend_;
  std::vector<int64_t> members_;
  std::shared_ptr<Watchdog> watchdog_;
  bool timed_ = true;
  std::map<int, std::shared_ptr<Mailbox>> mailboxes_;
};

}  // namespace switchyard::parallel
