// Streams and events. Computation ends as soon as it is queued, and a collective as late as it can:
// when the default stream or the host waits for it. Work that could race with one is refused.
#pragma once

#include <cuda_runtime_api.h>

#include "tests/cuda/stand_in/memory.h"

namespace switchyard::stand_in {

cudaStream_t create_stream(int gpu, int priority);
void destroy_stream(cudaStream_t stream);
void check_stream(cudaStream_t stream);

cudaEvent_t create_event(int gpu, bool is_timed);
void destroy_event(cudaEvent_t event);
bool has_happened(cudaEvent_t event);
void check_timed(cudaEvent_t event);
void record_event(cudaEvent_t event, cudaStream_t stream, int gpu);
void make_stream_wait(cudaStream_t stream, cudaEvent_t event);

// The host waits in `function`: for a stream, for an event, or for everything.
void wait_on_host(const char* function, cudaStream_t stream);
void wait_on_host(const char* function, cudaEvent_t event);
void wait_on_host(const char* function);

// The device memory that a piece of work is known to use.
struct Accesses {
  std::vector<Bytes> reads;
  std::vector<Bytes> writes;
};

// Checks the stream and the memory, which must both be that GPU's.
Place queue_work(cudaStream_t stream, int gpu, const Accesses& accesses);
// The same for work whose memory no other stream may use before waiting for it.
Place queue_collective(cudaStream_t stream, int gpu, const Accesses& accesses);

}  // namespace switchyard::stand_in
