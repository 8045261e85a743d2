#include "parallel/comm/channel.h"

#include <ATen/record_function.h>

#include "nn/intercept_key.h"
#include "parallel/backends/device_links.h"
#include "parallel/watchdog.h"

namespace switchyard::parallel {

Channel::Channel(BackendPtr host, std::vector<int64_t> members, std::shared_ptr<Watchdog> watchdog,
                 bool timed)
    : host_(std::move(host)),
      members_(std::move(members)),
      watchdog_(std::move(watchdog)),
      timed_(timed) {}

void Channel::attach(std::shared_ptr<DeviceLinks> links, BackendPtr backend) {
  device_links_ = std::move(links);
  device_ = std::move(backend);
}

std::shared_ptr<Channel> Channel::without_device() const {
  return std::make_shared<Channel>(host_, members_, watchdog_, timed_);
}

bool Channel::has_device() const { return device_ && !device_links_->is_closed(); }

// Within a machine, MPI's transfers are copies by the same cores that compute, so none is hidden.
bool Channel::works_in_background() const {
  return has_device() || (size() > 1 && host_->getBackendName() != kMpiOnOneNode);
}

bool Channel::is_for_device(const Tensor& x) const {
  return has_device() && x.device() == device_links_->device();
}

Pending Channel::start(const char* name, int64_t peer, const Tensor& x,
                       const std::function<WorkPtr(c10d::Backend&)>& begin) const {
  RECORD_USER_SCOPE(name);  // For profilers.
  const bool on_device = is_for_device(x);
  TORCH_CHECK(on_device || x.is_cpu(), name, " has no back end for ", x.device(),
              ": call World::use_device with it before making the group");
  const std::span all(members_);
  const auto awaited = peer == kEveryone ? all : all.subspan(peer, 1);
  const auto work = std::make_shared<WorkPtr>();
  watch(name, awaited, [&] { *work = begin(on_device ? *device_ : *host_); });
  if (on_device) device_links_->wait_for(name, awaited, **work);
  // Given any limit, NCCL's wait blocks the host; given none, Gloo's has one of its own.
  const std::chrono::milliseconds limit = on_device ? kNoTimeout : kForever;
  return [self = shared_from_this(), name, awaited, work, limit] {
    const WorkPtr mine = std::move(*work);  // So that the tensors go when the wait returns.
    TORCH_CHECK(mine, name, " was waited for twice");
    RECORD_USER_SCOPE(std::string(name) + ", waiting");
    self->watch(name, awaited, [&] { mine->wait(limit); });
  };
}

void Channel::watch(const char* name, std::span<const int64_t> awaited,
                    const std::function<void()>& call) const {
  // What a back end does, perhaps for other collectives too, is no part of a checkpoint around it.
  const c10::impl::ExcludeDispatchKeyGuard unseen(nn::kInterceptKey);
  watchdog_ ? watchdog_->watch(name, awaited, timed_, call) : call();
}

}  // namespace switchyard::parallel
