// What the copies of a Group share: its back end, and the waiting for it.
#pragma once

#include <deque>
#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/group.h"

namespace switchyard::parallel {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class Channel {
 public:
  static constexpr int64_t kEveryone = -1;
  using Timeout = std::shared_ptr<const std::chrono::milliseconds>;

  Channel() = default;  // One rank.
  Channel(BackendPtr backend, Timeout timeout);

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
  Timeout timeout_;
  std::map<int, std::shared_ptr<Mailbox>> mailboxes_;
};

}  // namespace switchyard::parallel
