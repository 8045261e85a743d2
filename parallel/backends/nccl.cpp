#include "base/error.h"
#include "parallel/backends/device_fabric.h"

std::string switchyard::parallel::cause_of(const std::exception& error) {
  constexpr std::string_view kMark = "Last error:\n";
  const std::string_view text = error.what();
  const size_t mark = text.find(kMark);
  if (mark == std::string_view::npos) return first_line(error);
  const std::string_view rest = text.substr(mark + kMark.size());
  return fmt::format("{}: {}", first_line(error), rest.substr(0, rest.find('\n')));
}

#ifdef SWITCHYARD_WITH_CUDA

#ifndef USE_C10D_NCCL
#define USE_C10D_NCCL
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "parallel/bootstrap/shared_store.h"
#include "parallel/communicators.h"

namespace switchyard::parallel {
namespace {

using Nccl = c10d::ProcessGroupNCCL;

// NCCL's settings lie inside LibTorch's options, and their size changes with the minor version.
void check_version() {
  const int loaded = c10d::getNcclVersionNumber();
  require(loaded / 100 == NCCL_VERSION_CODE / 100,
          "Switchyard was built for NCCL {}.{}.{}, but has loaded {}; run it with the NCCL that "
          "came with its LibTorch (see LD_LIBRARY_PATH and LD_PRELOAD), or build it again",
          NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH, c10d::getNcclVersion());
}

// This only fills in what the user has not chosen.
void choose_defaults(bool one_node) {
  if (one_node) setenv("NCCL_SOCKET_IFNAME", "lo", 0);  // Where NCCL listens for its peers.
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", 0);       // It keeps a time of its own.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);        // Collectives take their buffers at the start.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);  // Two communicators start kernels in our order.
  // It warns that messages take their turn with all else, which the pipeline's order allows for.
  setenv("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0", 0);
}

class NcclFabric final : public DeviceFabric {
 public:
  explicit NcclFabric(at::Device device) : device_(device) {}

  at::Device device() const override { return device_; }

  BackendPtr connect(const Group& hosts, const std::vector<int64_t>& members) override {
    const auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = kForever;
    options->config.maxCTAs = static_cast<int>(nccl_channels());
    options->group_name = std::to_string(groups_++);
    options->global_ranks_in_group.assign(members.begin(), members.end());
    BackendPtr backend;
    with_shared_store(hosts, [&](const StorePtr& store) {
      const c10::DeviceGuard on_the_card(device_);
      backend = c10::make_intrusive<Nccl>(store, static_cast<int>(hosts.rank()),
                                          static_cast<int>(hosts.size()), options);
      // Otherwise the first collective would make a communicator, and so would each pair.
      backend->eagerConnectSingleDevice(device_);
    });
    return backend;
  }

  // A copy of a work has its events and not its results.
  Probe probe(c10d::Work& work) const override {
    const auto copy = c10::make_intrusive<Nccl::WorkNCCL>(dynamic_cast<Nccl::WorkNCCL&>(work));
    return [copy, device = device_] {
      const c10::DeviceGuard on_the_card(device);
      const bool ended = copy->isCompleted();
      if (const std::exception_ptr error = copy->exception()) std::rethrow_exception(error);
      return ended;
    };
  }

 private:
  at::Device device_;
  int groups_ = 0;
};

}  // namespace

std::unique_ptr<DeviceFabric> open_nccl(at::Device device, bool one_node) {
  choose_defaults(one_node);
  check_version();
  if (!device.has_index()) device.set_index(c10::cuda::current_device());
  return std::make_unique<NcclFabric>(device);
}

}  // namespace switchyard::parallel

#else

namespace switchyard::parallel {

std::unique_ptr<DeviceFabric> open_nccl(at::Device device, bool) {
  reject("this build has no CUDA, so it cannot use {}; build with `./run build --cuda`",
         device.str());
}

}  // namespace switchyard::parallel

#endif
