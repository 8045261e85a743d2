// Data parallelism: fully sharded (Zhao et al., arXiv:2304.11277), replicated, or both.
//
// A rank keeps float32 shards of the weights and of their gradients. A unit's weights are gathered,
// in the type to compute in, just before it runs, and freed afterwards. Gradients are summed and
// never averaged: the loss is already divided by the global token count, which is also right for
// experts on any layout. Frozen weights have buffers of their own, and no gradients.
#pragma once

#include "nn/flat_buffer.h"
#include "parallel/mesh.h"

namespace switchyard::parallel {

// Parameters that are gathered together: a block's, say.
struct Unit {
  std::vector<nn::NamedParameter> parameters;
  bool is_lookup = false;      // In its own turn, the backward does not read its weights.
  bool is_tied = false;        // The model's other end uses it too.
  bool rounds_frozen = false;  // Its frozen weights are kept only in the type to compute in.
};

// Every collective starts at a fixed point of the program, so all ranks issue them in one order.
class ShardedWeights {
 public:
  // `units` are this rank's, in the order of their forwards. Unless they `reshard`, they stay
  // gathered for a whole step, and their gradients are sent once. It does not communicate.
  ShardedWeights(const std::vector<Unit>& units, const Mesh& mesh,
                 const at::TensorOptions& compute_in, bool reshard);
  ShardedWeights(const ShardedWeights&) = delete;
  ShardedWeights& operator=(const ShardedWeights&) = delete;
  ~ShardedWeights();

  const std::vector<nn::Piece>& pieces() const { return pieces_; }

  // Runs code that reads the given units. It is the turn of the last of them, and the one after
  // that is fetched meanwhile. The backward does the same in reverse, so every result that needs a
  // gradient must be returned.
  std::vector<Tensor> run(const std::vector<size_t>& units,
                          c10::function_ref<std::vector<Tensor>()> forward);

  // A step is begin_step(), passes, and finish_step(). The pieces' gradients are then complete, and
  // their values may be changed. `is_last` marks the step's last backward through its units. Roots
  // that need no gradient are ignored.
  void begin_step();
  void backward(const std::vector<Tensor>& roots, const std::vector<Tensor>& gradients,
                bool is_last);
  void finish_step();
  // Says after an update which parameters' rounded copies are still current. The next step rounds
  // only the others, and any whose values an operator has changed since.
  void note_rounded(c10::function_ref<bool(const nn::NamedParameter&)> is_rounded);

  // This rank's part of the squared global norm: each weight counts on exactly one rank.
  Tensor squared_norm_share() const;

 private:
  class Bucket;
  struct UnitState {
    bool is_lookup;
    bool is_tied;
    std::vector<Bucket*> buckets;
    std::vector<Bucket*> trained;  // Some of those.
    bool has_backward = false;     // Not if it is frozen, and so is all before it.
    bool in_backward = false;
  };

  void fetch(size_t unit);
  void await(size_t unit);
  void release(size_t unit);
  void begin_backward(const std::vector<size_t>& units);
  void end_backward();
  std::vector<Tensor> postpone_backward(const std::vector<Tensor>& results);
  void finish_scatters();

  bool reshard_;
  at::Device device_;
  bool is_last_backward_ = false;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  std::vector<UnitState> units_;
  std::vector<Bucket*> scattering_;
  std::vector<Tensor> postponed_roots_;
  std::vector<Tensor> postponed_gradients_;
  std::vector<nn::Piece> pieces_;
};

}  // namespace switchyard::parallel
