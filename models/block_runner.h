// How a model's blocks are run: compiled or not, recomputed or not, and with their experts here or
// on other ranks. The blocks themselves hold only the mathematics.
#pragma once

#include <map>

#include "compile/tensor_struct.h"
#include "models/block.h"

namespace switchyard::models {

using compile::Tensors;

// The regions of each kind of block, made when they are first asked for. Blocks with a window have
// their own for the mixer, and all share that of the experts.
class BlockRegions {
 public:
  using Dense = compile::TypedRegion<Block, Block::Input, Tensor>;
  using Before = compile::TypedRegion<Block, Block::Input, Block::RoutedTokens>;
  using After = compile::TypedRegion<Block, Block::CombinedTokens, Tensor>;

  explicit BlockRegions(const compile::RegionOptions& options);

  Dense& dense(const Block& block);
  Before& before(const Block& block);
  After& after(const Block& block);
  compile::TypedRegion<Experts, parallel::Dispatched, Tensor> experts;

  std::vector<compile::RegionReport> reports() const;

 private:
  compile::RegionOptions options_;
  std::map<std::string, Dense> dense_;  // These three are by their names in reports.
  std::map<std::string, Before> before_;
  std::map<std::string, After> after_;
};

// At first, it runs blocks eagerly on one process. All of a model's blocks share one, and so share
// their graphs. It must outlive the backward pass.
struct BlockRunner {
  struct Combined {
    Tensor y_TD;
    Tensor dropped;  // See DispatchPlan.
  };

  explicit BlockRunner(const ModelConfig& config) : dispatcher(config.num_experts) {}

  // Dispatches each token to its experts, runs those, and combines their results. The combining is
  // left to `tail`.
  Combined run_experts(Experts& experts, const Tensor& x_BSD, const Tensor& choice_TK,
                       const Tensor& gate_TK, const compile::Tail& tail);
  bool recomputes(int64_t layer) const {
    return recompute_every > 0 && (layer + 1) % recompute_every == 0;
  }
  Tensor expert_bias(int64_t layer) const {
    return expert_bias_LE.defined() ? expert_bias_LE[layer] : Tensor();
  }

  parallel::TokenDispatcher dispatcher;
  // Every so many blocks, one keeps nothing but its input; 0 is none.
  int64_t recompute_every = 0;
  BlockRegions regions{compile::RegionOptions{.enable = false}};
  bool mark_routed_tokens = true;
  bool returns_router_input = false;
  Tensor expert_bias_LE;  // For a family that stores none. Undefined if the job has none either.
  // If set, it calls `forward` while that layer's weights are gathered. It is given the results
  // that have gradients, and returns them.
  std::function<Tensors(int64_t layer, const std::function<Tensors()>& forward)> with_weights;
};

}  // namespace switchyard::models
