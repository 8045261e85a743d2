#include "tests/cuda/stand_in/streams.h"

#include <algorithm>

#include "tests/cuda/stand_in/calls.h"

namespace switchyard::stand_in {
namespace {

// A vector clock: for each stream, how many of its collectives are known to have ended.
using Clock = std::map<StreamId, int64_t>;

struct Stream {
  static constexpr const char* kName = "stream";
  std::optional<int> gpu;  // The default stream is that of whichever GPU is current.
  int priority = 0;
  Clock clock;
};

struct Event {
  static constexpr const char* kName = "event";
  int gpu;
  bool is_timed;
  bool is_recorded = false;
  Clock clock;
};

struct InFlight {
  StreamId stream;
  int64_t number;
  Accesses accesses;

  bool precedes(const Clock& clock) const {
    const auto known = clock.find(stream);
    return known != clock.end() && known->second >= number;
  }
};

struct Queues {
  Stream default_stream;
  Handles<cudaStream_t, Stream> streams;
  Handles<cudaEvent_t, Event> events;
  std::vector<InFlight> collectives;  // Those for which the host has not waited.
};

Stream& stream_of(cudaStream_t handle) {
  return handle == nullptr ? the<Queues>().default_stream : the<Queues>().streams[handle];
}

Stream& stream_on(int gpu, cudaStream_t handle) {
  Stream& stream = stream_of(handle);
  demand(stream.gpu.value_or(gpu) == gpu, "the stream is not one of GPU {}", gpu);
  return stream;
}

void host_learns(const char* function, const Clock& clock) {
  the<Journal>().host_waits.emplace_back(function);
  std::erase_if(the<Queues>().collectives, [&](const InFlight& c) { return c.precedes(clock); });
}

bool overlap(const std::vector<Bytes>& some, const std::vector<Bytes>& others) {
  return std::ranges::any_of(some, [&](const Bytes& one) {
    return std::ranges::any_of(others, [&](const Bytes& other) { return one.overlaps(other); });
  });
}

bool conflict(const Accesses& a, const Accesses& b) {
  return overlap(a.writes, b.writes) || overlap(a.writes, b.reads) || overlap(a.reads, b.writes);
}

}  // namespace

cudaStream_t create_stream(int gpu, int priority) {
  return the<Queues>().streams.add({gpu, priority});
}

void destroy_stream(cudaStream_t stream) { the<Queues>().streams.remove(stream); }

void check_stream(cudaStream_t stream) { stream_of(stream); }

int stream_priority(StreamId stream) {
  const std::scoped_lock lock(the<std::mutex>());
  return stream_of(std::bit_cast<cudaStream_t>(stream)).priority;
}

cudaEvent_t create_event(int gpu, bool is_timed) {
  return the<Queues>().events.add({gpu, is_timed});
}

void destroy_event(cudaEvent_t event) { the<Queues>().events.remove(event); }

bool has_happened(cudaEvent_t event) {
  const Clock& clock = the<Queues>().events[event].clock;
  return std::ranges::none_of(the<Queues>().collectives, [&](const InFlight& collective) {
    return collective.precedes(clock) && !collective.precedes(the<Queues>().default_stream.clock);
  });
}

void check_timed(cudaEvent_t event) {
  const Event& state = the<Queues>().events[event];
  demand(state.is_timed && state.is_recorded, "the event has recorded no time");
}

void record_event(cudaEvent_t event, cudaStream_t stream, int gpu) {
  Event& state = the<Queues>().events[event];
  const Stream& on = stream_of(stream);
  demand(on.gpu.value_or(gpu) == state.gpu, "the event and the stream are of different GPUs");
  state.clock = on.clock;
  state.is_recorded = true;
  ++the<Journal>().events_recorded;
}

void make_stream_wait(cudaStream_t stream, cudaEvent_t event) {
  Clock& clock = stream_of(stream).clock;
  for (const auto& [other, count] : the<Queues>().events[event].clock)
    clock[other] = std::max(clock[other], count);
  ++the<Journal>().stream_waits;
}

void wait_on_host(const char* function, cudaStream_t stream) {
  host_learns(function, stream_of(stream).clock);
}

void wait_on_host(const char* function, cudaEvent_t event) {
  host_learns(function, the<Queues>().events[event].clock);
}

void wait_on_host(const char* function) {
  the<Journal>().host_waits.emplace_back(function);
  the<Queues>().collectives.clear();
}

Place queue_work(cudaStream_t stream, int gpu, const Accesses& accesses) {
  const Clock& clock = stream_on(gpu, stream).clock;
  for (const Bytes& range : accesses.reads) check_allocated(range, gpu);
  for (const Bytes& range : accesses.writes) check_allocated(range, gpu);
  Place place{.stream = std::bit_cast<StreamId>(stream)};
  for (const InFlight& collective : the<Queues>().collectives) {
    if (collective.precedes(clock)) continue;
    demand(!conflict(accesses, collective.accesses),
           "it uses the memory of a collective for which its stream has not waited");
    ++place.collectives_beside;
  }
  return place;
}

Place queue_collective(cudaStream_t stream, int gpu, const Accesses& accesses) {
  const Place place = queue_work(stream, gpu, accesses);
  const int64_t number = ++stream_of(stream).clock[place.stream];
  the<Queues>().collectives.push_back({place.stream, number, accesses});
  return place;
}

}  // namespace switchyard::stand_in
