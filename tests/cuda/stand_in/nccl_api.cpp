// NCCL's entry points, under the real ProcessGroupNCCL. Nothing passes between the ranks: a test
// compares their journals to see that their calls would meet.
#include <nccl.h>

#include "tests/cuda/stand_in/calls.h"
#include "tests/cuda/stand_in/gpus.h"
#include "tests/cuda/stand_in/streams.h"

using namespace switchyard::stand_in;

namespace {

constexpr int kNoPeer = -1;

template <typename Body>
ncclResult_t nccl_call(const char* function, const Body& body) {
  return serve(function, ncclInvalidArgument, body);
}

struct Connection {
  static constexpr const char* kName = "communicator";
  int index;
  int ranks;
  int rank;
  int gpu;
};
using Connections = Handles<ncclComm_t, Connection>;

thread_local int open_groups = 0;

size_t bytes_of(size_t count, ncclDataType_t type) {
  constexpr std::array<size_t, ncclNumTypes> kSizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kSizes.at(type);
}

// How much of a collective's buffer there is: nothing, this rank's part, or a part for each rank.
enum class Share : uint8_t { kNothing, kOnePart, kAllParts };

struct Buffer {
  const void* start = nullptr;
  Share share = Share::kNothing;
};

ncclResult_t communicate(const char* name, Buffer in, Buffer out, size_t part, int peer,
                         ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(name, [&] {
    const Connection& connection = the<Connections>()[comm];
    demand(peer >= kNoPeer && peer < connection.ranks, "there is no rank {}", peer);
    const auto memory = [&](const Buffer& buffer) {
      const size_t parts =
          buffer.share == Share::kAllParts ? connection.ranks : buffer.share == Share::kOnePart;
      return Bytes(buffer.start, parts * part);
    };
    const Bytes read = memory(in);
    const Bytes written = memory(out);
    if (read.overlaps(written)) {
      const auto [whole, own] =
          read.size > written.size ? std::pair(read, written) : std::pair(written, read);
      const size_t offset = in.share == out.share ? 0 : connection.rank * part;
      demand(own.first == whole.first + offset, "the buffers overlap, and are not in place");
    }
    the<Journal>().collectives.push_back(
        {name, connection.index, static_cast<int64_t>(part), peer,
         queue_collective(stream, connection.gpu, {{read}, {written}})});
  });
}

}  // namespace

std::vector<Communicator> switchyard::stand_in::communicators() {
  const std::scoped_lock lock(the<std::mutex>());
  return the<std::vector<Communicator>>();
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&] { *id = {}; });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId, int rank,
                                    ncclConfig_t* config) {
  return nccl_call(__func__, [&] {
    const ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
    demand(rank >= 0 && rank < ranks, "there is no rank {} of {}", rank, ranks);
    demand(config->magic == unset.magic && config->size == unset.size,
           "the configuration was not made by this version's NCCL_CONFIG_INITIALIZER");
    demand(config->maxCTAs == unset.maxCTAs || config->maxCTAs >= std::max(config->minCTAs, 1),
           "maxCTAs is {}", config->maxCTAs);
    auto& all = the<std::vector<Communicator>>();
    *comm = the<Connections>().add({static_cast<int>(all.size()), ranks, rank, runtime_gpu()});
    all.push_back({ranks, rank, config->maxCTAs});
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return nccl_call(__func__, [&] {
    the<Connections>()[comm];
    wait_on_host("ncclCommFinalize");
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return nccl_call(__func__, [&] { the<Connections>().remove(comm); });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return nccl_call(__func__, [&] {
    the<Connections>()[comm];
    *error = ncclSuccess;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  return nccl_call(__func__, [&] { *ranks = the<Connections>()[comm].ranks; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return nccl_call(__func__, [&] { *rank = the<Connections>()[comm].rank; });
}

ncclResult_t ncclGroupStart() {
  return nccl_call(__func__, [] { ++open_groups; });
}

ncclResult_t ncclGroupEnd() {
  return nccl_call(__func__, [] {
    demand(open_groups > 0, "no group has been started");
    --open_groups;
  });
}

using enum Share;

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return communicate("all-reduce", {in, kOnePart}, {out, kOnePart}, bytes_of(count, type), kNoPeer,
                     comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return communicate("all-gather", {in, kOnePart}, {out, kAllParts}, bytes_of(count, type), kNoPeer,
                     comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return communicate("reduce-scatter", {in, kAllParts}, {out, kOnePart}, bytes_of(count, type),
                     kNoPeer, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return communicate("all-to-all", {in, kAllParts}, {out, kAllParts}, bytes_of(count, type),
                     kNoPeer, comm, stream);
}

ncclResult_t ncclBcast(void* both, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return communicate("broadcast", {}, {both, kOnePart}, bytes_of(count, type), root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return communicate("send", {in, kOnePart}, {}, bytes_of(count, type), peer, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return communicate("recv", {}, {out, kOnePart}, bytes_of(count, type), peer, comm, stream);
}

}  // extern "C"
