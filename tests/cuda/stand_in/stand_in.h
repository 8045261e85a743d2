// A stand-in for the CUDA runtime and driver, and for the entry points of cuBLAS, cuDNN and NCCL.
// It reports eight H100s, checks each call as the real library would, and keeps a journal of the
// work. It computes nothing.
//
// The library is named libcuda.so.1. A program that loads it before LibTorch finds its functions in
// place of NVIDIA's, by linking or by dlopen, and so never reaches a real GPU.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace switchyard::stand_in {

inline constexpr int kGpus = 8;
inline constexpr int kMultiprocessors = 132;
inline constexpr int64_t kMemoryBytes = int64_t{81079} << 20;

using StreamId = uintptr_t;
inline constexpr StreamId kDefaultStream = 0;

// Where a piece of work was queued.
struct Place {
  StreamId stream;
  int collectives_beside;  // Those queued before it, on other streams, for which it does not wait.
};

using Extent = std::array<int64_t, 3>;

struct Launch {
  std::string kernel;  // Mangled, unless it is extern "C".
  Extent grid;
  Extent block;
  int64_t shared_bytes;  // The dynamic part.
  Place place;
};

enum class Dtype : uint8_t { kHalf, kBFloat16, kFloat, kDouble };

// A call of cuBLAS, whose matrices are column-major: C[m, n] = A[m, k] B[k, n] + beta C.
struct Matmul {
  int64_t m, n, k;
  Dtype operands;
  Dtype result;
  double beta;
  bool
      reduces_in_result_dtype;  // Whether cuBLAS may round partial sums to a 16-bit result's dtype.
  Place place;
};

// A graph that cuDNN was told to run.
struct CudnnGraph {
  std::vector<std::vector<int64_t>> shapes;  // Of the tensors that it reads and writes.
  Place place;
};

struct Copy {
  enum class Kind : uint8_t { kToDevice, kToHost, kOnDevice, kMemset };
  Kind kind;
  int64_t bytes;
  bool is_pageable;  // The host's side is not pinned, so the call may block.
  Place place;
};

// A call of NCCL. An all-to-all with uneven parts is a "send" and a "recv" for each peer.
struct Collective {
  std::string name;
  int communicator;  // Its index in communicators().
  int64_t bytes;     // Of this rank's part.
  int peer;          // Or the root, or -1.
  Place place;
};

struct Journal {
  std::vector<Launch> launches;
  std::vector<Matmul> matmuls;
  std::vector<CudnnGraph> cudnn_graphs;
  std::vector<Copy> copies;
  std::vector<Collective> collectives;
  std::vector<std::string> host_waits;  // The calls that would block until the GPU caught up.
  std::vector<std::string> refusals;    // The calls that returned an error, and why.
  int events_recorded = 0;
  int stream_waits = 0;
  int modules_loaded = 0;
};

// All that has happened since the last call.
Journal take_journal();

struct Communicator {
  int ranks;
  int rank;
  int max_ctas;  // Negative if NCCL is left to choose.
};

std::vector<Communicator> communicators();  // All that were ever made, in order.
std::set<int> opened_gpus();                // Those on which this process has a context.
int stream_priority(StreamId stream);       // Lower is more urgent.

// Device memory holds nothing. What the host copies from it is zeros, which `answer` may overwrite.
using Answer = std::function<void(std::span<std::byte>)>;
void answer_reads_with(Answer answer);

}  // namespace switchyard::stand_in
