#include "parallel/channel.h"

namespace switchyard::parallel {

Channel::Channel(BackendPtr backend, Timeout timeout)
    : backend_(std::move(backend)), timeout_(std::move(timeout)) {}

Pending Channel::start(const char*, int64_t,
                       const std::function<WorkPtr(c10d::Backend&)>& begin) const {
  return [work = begin(*backend_), timeout = timeout_]() mutable {
    work->wait(*timeout);
    work.reset();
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
