// The first rank of a layout, without the others. Each of those is taken to send what this one
// does.
#pragma once

#include "parallel/mesh.h"

namespace switchyard::bench {

struct Messages {
  int64_t on_device = 0;  // Collectives, sends and receives.
  int64_t on_host = 0;
  int64_t bytes = 0;  // Of the buffers that the device's are given.
};

// Its groups count what they are asked for in `messages`, which must outlive them.
parallel::Mesh lone_rank_of(const parallel::Degrees& layout, int64_t ranks, at::Device device,
                            Messages& messages);

}  // namespace switchyard::bench
