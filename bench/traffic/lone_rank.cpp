#include "bench/traffic/lone_rank.h"

#include <numeric>

#include "parallel/backends/device_fabric.h"
#include "parallel/backends/device_links.h"
#include "parallel/comm/channel.h"
#include "tests/gpu/host_device.h"

namespace switchyard::bench {
namespace {

using at::Tensor;
using parallel::WorkPtr;
using Tensors = std::vector<Tensor>;

struct FinishedWork final : c10d::Work {
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

class CountingBackend final : public c10d::Backend {
 public:
  CountingBackend(int64_t ranks, Messages& messages)
      : Backend(0, static_cast<int>(ranks)), messages_(messages) {}

  // The host reads sizes that were gathered, so small messages are really repeated.
  WorkPtr _allgather_base(Tensor& out, Tensor& x, const c10d::AllgatherOptions&) override {
    constexpr size_t kSmallMessage = 4096;
    if (x.nbytes() <= kSmallMessage) test::on_host(out).copy_(test::on_host(x));
    return count(out);
  }
  WorkPtr allreduce(Tensors& x, const c10d::AllreduceOptions&) override { return count(x[0]); }
  WorkPtr _reduce_scatter_base(Tensor&, Tensor& x, const c10d::ReduceScatterOptions&) override {
    return count(x);
  }
  WorkPtr alltoall_base(Tensor&, Tensor& x, std::vector<int64_t>&, std::vector<int64_t>&,
                        const c10d::AllToAllOptions&) override {
    return count(x);
  }
  WorkPtr send(Tensors& x, int, int) override { return count(x[0]); }
  WorkPtr recv(Tensors& x, int, int) override { return count(x[0]); }

 private:
  WorkPtr count(const Tensor& buffer) {
    ++(buffer.is_cpu() ? messages_.on_host : messages_.on_device);
    if (!buffer.is_cpu()) messages_.bytes += static_cast<int64_t>(buffer.nbytes());
    return c10::make_intrusive<FinishedWork>();
  }

  Messages& messages_;
};

class CountingFabric final : public parallel::DeviceFabric {
 public:
  CountingFabric(at::Device device, Messages& messages) : device_(device), messages_(messages) {}

  at::Device device() const override { return device_; }
  parallel::BackendPtr connect(const parallel::Group& /*hosts*/,
                               const std::vector<int64_t>& members) override {
    return c10::make_intrusive<CountingBackend>(std::ssize(members), messages_);
  }
  Probe probe(c10d::Work& /*work*/) const override {
    return [] { return true; };
  }

 private:
  at::Device device_;
  Messages& messages_;
};

}  // namespace

parallel::Mesh lone_rank_of(const parallel::Degrees& layout, int64_t ranks, at::Device device,
                            Messages& messages) {
  const auto links = std::make_shared<parallel::DeviceLinks>(
      std::make_unique<CountingFabric>(device, messages), nullptr, 0);
  const auto connect = [&](const std::vector<int64_t>& members, parallel::Traffic traffic) {
    if (members.size() == 1) return parallel::Group();
    const parallel::BackendPtr backend = links->connect({}, members, traffic);
    const auto channel = std::make_shared<parallel::Channel>(backend, members, nullptr, false);
    channel->attach(links, backend);
    return parallel::Group(channel);
  };
  std::vector<int64_t> everyone(ranks);
  std::iota(everyone.begin(), everyone.end(), 0);
  return {connect(everyone, parallel::Traffic::kUrgent), layout, connect};
}

}  // namespace switchyard::bench
