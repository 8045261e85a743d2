// What a layout takes from each GPU for communication: NCCL's communicators with their buffers, and
// the streaming multiprocessors (SMs) that its kernels occupy. docs/gpus.md derives the figures.
#pragma once

#include "parallel/mesh.h"
#include "parallel/mesh_shape.h"

namespace switchyard::parallel {

// The most channels of one communicator, which is 16 unless the user has set NCCL's variables for
// it. Each channel has buffers of its own, and occupies an SM while an operation runs.
int64_t nccl_channels();

struct Communicator {
  GroupShape group;
  int64_t peers = 0;  // The ranks that all-to-alls or a pipeline's messages reach directly.

  // GPU memory outside LibTorch's allocator.
  int64_t buffer_bytes(int64_t ranks_per_node) const;
};

// Those of the first rank, which has the most. Muon `exchanges_shards` in all-to-alls.
std::vector<Communicator> list_communicators(const Degrees& degrees, int64_t ranks,
                                             bool exchanges_shards);

// Sends a few bytes to each of those peers. NCCL allocates a pair's buffers at its first message,
// which would otherwise come when a step has filled the GPU. All ranks call it.
void connect_peers(const Mesh& mesh, const Degrees& degrees, bool exchanges_shards,
                   at::Device device);

// The SMs that NCCL's kernels occupy while the experts compute.
int64_t sms_beside_experts(const Degrees& degrees, int64_t ranks, int64_t ranks_per_node);

// While it lives, LibTorch's grouped matmul leaves so many SMs free. That kernel starts one block
// on each SM, so it would take twice as long if some of them had to wait for a place.
class SmCarveout {
 public:
  explicit SmCarveout(int64_t sms);
  SmCarveout(const SmCarveout&) = delete;
  SmCarveout& operator=(const SmCarveout&) = delete;
  ~SmCarveout();

 private:
  std::optional<int32_t> outer_;
};

}  // namespace switchyard::parallel
