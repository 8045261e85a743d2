#include "models/block.h"

#include "compile/checkpoint.h"

namespace switchyard::models {

BlockRegions::BlockRegions(const compile::RegionOptions& options)
    : before("block.before", &Block::before, options),
      experts("block.experts", &Block::experts, options),
      after("block.after", &Block::after, options) {}

std::vector<compile::RegionReport> BlockRegions::reports() const {
  std::vector<compile::RegionReport> all;
  for (const compile::Region* region : {&before, &experts, &after}) {
    std::ranges::move(region->reports(), std::back_inserter(all));
  }
  return all;
}

Block::Block(const ModelConfig& config, int64_t layer)
    : layer_(layer),
      attention_norm_(add_child<RmsNorm>("input_layernorm", config.hidden_size, config.norm_eps)),
      attention_(add_child<Attention>("self_attn", config)),
      moe_norm_(
          add_child<RmsNorm>("post_attention_layernorm", config.hidden_size, config.norm_eps)),
      mlp_(add_child<nn::Module>("mlp")),
      router_(mlp_.add_child<Router>("gate", config)),
      experts_(mlp_.add_child<Experts>("experts", config)) {}

Tensors Block::before(const Tensors& x_cos_sin) const {
  const Tensor& x_BSD = x_cos_sin[0];
  const Tensor residual_BSD =
      x_BSD + attention_(attention_norm_(x_BSD), x_cos_sin[1], x_cos_sin[2]);
  const Tensor normed_BSD = moe_norm_(residual_BSD);
  const auto [choice_TK, gate_TK, aux_loss, load_E] = router_.forward(normed_BSD);
  return {residual_BSD, normed_BSD, choice_TK, gate_TK, aux_loss, load_E};
}

Tensors Block::experts(const Tensors& dispatched) const {
  return {experts_(dispatched[0], dispatched[1], dispatched[2], dispatched[3])};
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): a region calls a method.
Tensors Block::after(const Tensors& residual_and_combined) const {
  const Tensor& residual_BSD = residual_and_combined[0];
  return {residual_BSD + residual_and_combined[1].view_as(residual_BSD)};
}

Tensors Block::run(const Tensors& x_cos_sin, BlockRunner& runner) {
  const Tensors out = runner.regions.before(*this, x_cos_sin);
  const auto& [residual_BSD, normed_BSD, choice_TK, gate_TK, aux_loss, load_E] =
      std::tie(out[0], out[1], out[2], out[3], out[4], out[5]);

  const parallel::Route route =
      compile::remember([&] { return runner.dispatcher.plan(choice_TK); });
  const auto [x_UD, rows_R, gate_R, offsets_L] =
      runner.dispatcher.dispatch(normed_BSD.flatten(0, 1), gate_TK, route);
  if (runner.mark_routed_tokens) {
    for (const Tensor& routed : {x_UD, rows_R, gate_R}) compile::mark_dynamic(routed, 0);
  }
  const Tensor y_UD = runner.regions.experts(*this, {x_UD, rows_R, gate_R, offsets_L})[0];
  const Tensor y_TD = runner.dispatcher.combine(y_UD, route);

  return {runner.regions.after(*this, {residual_BSD, y_TD})[0], aux_loss, load_E};
}

BlockOutput Block::forward(const Tensor& x_BSD, const Rope& rope, BlockRunner& runner) {
  const Tensors inputs{x_BSD, rope.cos, rope.sin};
  const auto whole = [this, &runner](const Tensors& x_cos_sin) { return run(x_cos_sin, runner); };
  const bool checkpointed =
      runner.checkpoint_every > 0 && (layer_ + 1) % runner.checkpoint_every == 0;
  const Tensors out = checkpointed ? compile::checkpoint(whole, inputs) : whole(inputs);
  return {out[0], out[1], out[2]};
}

}  // namespace switchyard::models
