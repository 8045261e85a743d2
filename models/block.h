// A decoder block is three regions: before, experts and after. Only dispatch and combine cut it,
// since only they need counts on the host. A checkpoint spans all three; what the regions
// recompute by themselves repeats no exchange.
#pragma once

#include "compile/region.h"
#include "models/moe.h"
#include "parallel/expert_parallel.h"

namespace switchyard::models {

using compile::Tensors;

struct BlockRegions {
  explicit BlockRegions(const compile::RegionOptions& options);
  std::vector<compile::RegionReport> reports() const;

  compile::Region before;
  compile::Region experts;
  compile::Region after;
};

// How blocks are run; at first, eagerly on one process. All
// of a model's blocks share one, and so share their graphs. It must outlive the backward pass.
struct BlockRunner {
  explicit BlockRunner(const ModelConfig& config) : dispatcher(config.num_experts) {}

  parallel::TokenDispatcher dispatcher;
  // Every so many blocks, one keeps nothing but its input; 0 is none.
  int64_t checkpoint_every = 0;
  BlockRegions regions{compile::RegionOptions{.enable = false}};
  bool mark_routed_tokens = true;
  Tensor expert_bias_LE;  // Undefined for none.
};

// Routing results are returned, never kept, so a recomputation cannot count them twice.
struct BlockOutput {
  Tensor x_BSD;
  Tensor aux_loss;
  Tensor load_E;
  Tensor dropped;
};

class Block final : public nn::Module, public nn::BuiltIn {
 public:
  Block(const ModelConfig& config, int64_t layer, const parallel::SequenceSplit& split = {});
  BlockOutput forward(const Tensor& x_BSD, const Rope& rope, BlockRunner& runner,
                      const Tensor& positions_BS = {}, const Tensor& is_token_BS = {});

  // Then may follow, each perhaps undefined: the expert bias, the positions within documents, and
  // which tokens are not padding.
  Tensors before(const Tensors& x_cos_sin) const;
  Tensors experts(const Tensors& dispatched) const;
  Tensors after(const Tensors& residual_and_combined) const;

 private:
  Tensors run(const Tensors& x_cos_sin, BlockRunner& runner);
  Tensor mix(const Tensor& x_TD, const Tensor& gate_TK, std::span<const parallel::Route> routes,
             BlockRunner& runner);
  Tensor mix_in_rounds(const Tensor& x_TD, const Tensor& gate_TK,
                       std::span<const parallel::Route> routes, BlockRunner& runner);

  int64_t layer_;
  RmsNorm& attention_norm_;
  Attention& attention_;
  RmsNorm& moe_norm_;
  nn::Module& mlp_;
  Router& router_;
  Experts& experts_;
};

}  // namespace switchyard::models
