// The tensors that a rank needs to go on training, on their way to and from a checkpoint.
#pragma once

#include "nn/flat_buffer.h"
#include "trainer/checkpoint/manifest.h"

namespace switchyard::trainer {

class CheckpointReader;

// The names of a checkpoint's tensors: a parameter's after one of the first four, or the last.
inline constexpr const char* kWeights = "weight/";
inline constexpr const char* kMeans = "exp_avg/";
inline constexpr const char* kVariances = "exp_avg_sq/";
inline constexpr const char* kMomenta = "momentum_buffer/";
inline constexpr const char* kExpertBias = "expert_bias";

struct HeldSlice : Slice {
  // `values` has an element for each of the piece's.
  static HeldSlice of(const char* kind, const nn::Piece& piece, at::Tensor values);

  at::Tensor values;  // Flat.
  bool is_first_copy;
};

using State = std::vector<HeldSlice>;

int64_t count_elements(const State& state);

// Overwrites every slice, through one small buffer on the host. Any but a weight that the
// checkpoint lacks becomes zero.
void read_state(CheckpointReader& checkpoint, const State& state);

// A copy of slices' elements on the host, one after another, in slabs that are pinned for a GPU.
class HostCopy {
 public:
  using Sink = std::function<void(std::string_view bytes)>;

  // The pinned memory that take() keeps for so many elements, without a sink.
  static int64_t pinned_bytes(int64_t elements);
  // Whether a rank whose share of its machine is `host_bytes` has room to pin that much.
  static bool has_room(int64_t pinned_bytes, int64_t host_bytes);

  // With a sink, which is shown each slab as it fills, one slab serves for all.
  void take(const State& state, const Sink& sink = {});
  void show(const Sink& sink) const;  // What take() kept. It does not touch the device.

 private:
  std::vector<at::Tensor> slabs_;
};

}  // namespace switchyard::trainer
