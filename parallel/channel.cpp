#include "parallel/channel.h"

#include <ATen/record_function.h>

#include "parallel/watchdog.h"

namespace switchyard::parallel {

Channel::Channel(BackendPtr backend, std::vector<int64_t> members,
                 std::shared_ptr<Watchdog> watchdog, bool timed)
    : backend_(std::move(backend)),
      members_(std::move(members)),
      watchdog_(std::move(watchdog)),
      timed_(timed) {}

Pending Channel::start(const char* name, int64_t peer,
                       const std::function<WorkPtr(c10d::Backend&)>& begin) const {
  RECORD_USER_SCOPE(name);  // For profilers.
  const std::span all(members_);
  const auto awaited = peer == kEveryone ? all : all.subspan(peer, 1);
  const auto work = std::make_shared<WorkPtr>();
  watchdog_->watch(name, awaited, timed_, [&] { *work = begin(*backend_); });
  return [self = shared_from_this(), name, awaited, work] {
    const WorkPtr mine = std::move(*work);  // So that the tensors go when the wait returns.
    TORCH_CHECK(mine, name, " was waited for twice");
    self->watchdog_->watch(name, awaited, self->timed_, [&] { mine->wait(kForever); });
  };
}

void Channel::Mailbox::deliver() {
  if (sent.empty() || expected.empty()) return;
  TORCH_CHECK(sent.front().numel() == expected.front().numel(), "a message of ",
              sent.front().numel(), " bytes met a receive of ", expected.front().numel());
  expected.front().copy_(sent.front());
  sent.pop_front();
  expected.pop_front();
  ++delivered;
}

Pending Channel::send_to_self(const Tensor& bytes, int tag) {
  auto& box = mailboxes_.try_emplace(tag, std::make_shared<Mailbox>()).first->second;
  box->sent.push_back(box->expected.empty() ? bytes.clone() : bytes);
  box->deliver();
  return [] {};
}

Pending Channel::receive_from_self(const Tensor& bytes, int tag) {
  auto& box = mailboxes_.try_emplace(tag, std::make_shared<Mailbox>()).first->second;
  const int64_t number = box->delivered + std::ssize(box->expected);
  box->expected.push_back(bytes);
  box->deliver();
  return [box, number, tag] {
    TORCH_CHECK(number < box->delivered, "this rank waits for a message with tag ", tag,
                " from itself, and has sent none");
  };
}

}  // namespace switchyard::parallel
