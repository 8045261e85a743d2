#include "parallel/communicators.h"

#include <bit>

#include "base/process.h"

namespace switchyard::parallel {
namespace {

// These are NCCL 2.28's. Each end of a connection has a buffer for each of three protocols, of 4,
// 4.7 and 0.5 MiB, and memory comes in units of 2 MiB. So on each channel, a rank holds:
constexpr int64_t kNvlinkPeerBytes = (10 + 2) << 20;    // The receiver has the buffers.
constexpr int64_t kNetworkPeerBytes = (10 + 10) << 20;  // Both ends have them.
constexpr int64_t kSwitchBytes = 2 << 20;  // For each rank of the machine, to reduce in NVSwitch.
constexpr int64_t kRelayBytes = 4 << 20;   // Likewise, to pass its messages to the network.
constexpr int64_t kRingAndTreePeers = 3;
constexpr int64_t kChannelsPerNic = 4;
constexpr int64_t kChannelsPerRemotePeer = 2;
constexpr int64_t kMostChannels = 64;

// As NCCL reads it. 0 if it is unset or no count.
int64_t channels_in(const char* variable) {
  const int64_t count = std::strtoll(environment(variable).value_or("").c_str(), nullptr, 0);
  return std::clamp<int64_t>(count, 0, kMostChannels);
}

int64_t message_channels() {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(nccl_channels())));
}

// The slowest link of a communicator decides for all its pairs.
int64_t channels_per_peer(const GroupShape& group, int64_t ranks_per_node) {
  if (group.ranks_on_node(ranks_per_node) == group.size) return message_channels();
  return std::min(kChannelsPerRemotePeer, message_channels());
}

void greet_everyone(const Group& group, const at::TensorOptions& options) {
  const std::vector<int64_t> one_each(group.size(), 1);
  group.all_to_all(at::zeros({group.size()}, options), one_each, one_each);
}

// Pairs take turns along the pipeline, since a send may last until it has been received.
void greet_neighbours(const Group& pipeline, bool is_ring, const at::TensorOptions& options) {
  const Tensor token = at::zeros({1}, options);
  for (int64_t earlier = 0; earlier < pipeline.size() - (is_ring ? 0 : 1); ++earlier) {
    const int64_t later = (earlier + 1) % pipeline.size();
    for (const auto& [from, to] : {std::pair(earlier, later), std::pair(later, earlier)}) {
      if (pipeline.rank() == from) pipeline.start_send(token, to)();
      if (pipeline.rank() == to) pipeline.start_receive(token, from)();
    }
  }
}

// LibTorch warns on every rank that the setting is experimental, which a user cannot act on.
void set_carveout(std::optional<int32_t> sms) {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  at::globalContext()._setSMCarveout_EXPERIMENTAL(sms);
}

}  // namespace

int64_t nccl_channels() {
  constexpr int64_t kUsual = 16;
  const int64_t ctas = channels_in("NCCL_MAX_CTAS");
  const int64_t channels = channels_in("NCCL_MAX_NCHANNELS");
  const int64_t chosen =
      ctas > 0 && channels > 0 ? std::min(ctas, channels) : std::max(ctas, channels);
  return std::max({chosen > 0 ? chosen : kUsual, channels_in("NCCL_MIN_CTAS"),
                   channels_in("NCCL_MIN_NCHANNELS")});
}

int64_t Communicator::buffer_bytes(int64_t ranks_per_node) const {
  const int64_t local = group.ranks_on_node(ranks_per_node);
  const bool spans_nodes = local < group.size;
  int64_t bytes = 0;
  if (local == 1) {
    // Alone on its machine, a rank also connects to those at each power of two, either way.
    const auto levels = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(group.size - 1)));
    bytes = std::min(nccl_channels(), kChannelsPerNic) * kNetworkPeerBytes *
            std::min(group.size - 1, kRingAndTreePeers + 2 * levels);
  } else {
    bytes = nccl_channels() *
            (std::min(group.size - 1, kRingAndTreePeers) * kNvlinkPeerBytes + local * kSwitchBytes);
  }
  if (peers == 0) return bytes;
  bytes += std::min(peers, local - 1) * channels_per_peer(group, ranks_per_node) * kNvlinkPeerBytes;
  return bytes + (spans_nodes ? local * message_channels() * kRelayBytes : 0);
}

std::vector<Communicator> list_communicators(const Degrees& degrees, int64_t ranks,
                                             bool exchanges_shards) {
  const MeshShape shape(degrees, ranks);
  std::vector<Communicator> all;
  // As in DeviceLinks, groups of the same ranks and the same traffic share one.
  const auto add = [&](const GroupShape& group, int64_t peers) {
    if (group.size == 1) return;
    auto same = std::ranges::find(all, group, &Communicator::group);
    if (same == all.end()) same = all.insert(all.end(), {group});
    same->peers = std::max(same->peers, std::min(peers, group.size - 1));
  };
  for (const GroupShape& group : {shape.all, shape.data, shape.replicas}) add(group, 0);
  for (const GroupShape& group : {shape.expert, shape.tensor, shape.context}) add(group, ranks);
  for (const GroupShape& group : {shape.whole_shards, shape.matrix_shards, shape.expert_shards})
    add(group, exchanges_shards ? ranks : 0);
  add(shape.pipeline, 2);
  if (degrees.pipeline > 1) {
    GroupShape both_ends = shape.replicas;  // For tied embeddings, as if the stages were adjacent.
    both_ends.size *= 2;
    all.push_back({both_ends});
  }
  return all;
}

void connect_peers(const Mesh& mesh, const Degrees& degrees, bool exchanges_shards,
                   at::Device device) {
  if (device.is_cpu()) return;
  const auto options = at::TensorOptions(at::kBFloat16).device(device);
  greet_everyone(mesh.expert, options);
  // In bfloat16, this sum is an all-to-all.
  for (const Axis& axis : {mesh.sequence.tensor, mesh.sequence.context})
    axis.scatter_sum(at::zeros({axis.size()}, options), 0);
  if (exchanges_shards) {
    for (const Group& group : {mesh.whole_shards, mesh.matrix_shards, mesh.expert_shards})
      greet_everyone(group, options);
  }
  greet_neighbours(mesh.pipeline, /*is_ring=*/degrees.stages_per_rank() > 1, options);
}

// Other collectives either hold up the computation, or are short and start beside attention.
int64_t sms_beside_experts(const Degrees& degrees, int64_t ranks, int64_t ranks_per_node) {
  const MeshShape shape(degrees, ranks);
  const bool tokens_travel = degrees.expert > 1 && degrees.expert_chunks != 1;
  const bool weights_travel = shape.expert_shards.size > 1 && degrees.reshards();
  int64_t sms = (tokens_travel ? message_channels() : 0) + (weights_travel ? nccl_channels() : 0);
  // A pipeline's receive waits on the GPU throughout the pass before its message is due.
  if (degrees.pipeline > 1) sms += channels_per_peer(shape.pipeline, ranks_per_node);
  constexpr int64_t kMost = 48;  // An L4 has only 58.
  return std::min(sms, kMost);
}

SmCarveout::SmCarveout(int64_t sms) : outer_(at::globalContext()._SMCarveout_EXPERIMENTAL()) {
  // A program's own choice stands.
  if (sms > 0 && !outer_) set_carveout(static_cast<int32_t>(sms));
}

SmCarveout::~SmCarveout() { set_carveout(outer_); }

}  // namespace switchyard::parallel
