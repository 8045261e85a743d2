#include "models/block.h"

#include "base/error.h"
#include "compile/tail.h"
#include "kernels/unrecorded.h"
#include "models/block_runner.h"

namespace switchyard::models {
namespace {

using compile::from_tensors;
using compile::Tail;
using compile::to_tensors;

Tensor normed_by(const TokenLayer* norm, const Tensor& x_BSD) {
  return norm ? (*norm)(x_BSD) : x_BSD;
}

std::unique_ptr<TokenLayer> make_mlp(const ModelConfig& config, const LayerConfig& layer,
                                     int64_t width, const parallel::Axis& tensor) {
  if (layer.make_mlp) return layer.make_mlp(config, width, tensor);
  return std::make_unique<Mlp>(config, width, tensor);
}

}  // namespace

Block::Block(const ModelConfig& config, int64_t layer, const parallel::SequenceSplit& split)
    : Block(config, config.layers.at(layer), layer, split) {}

Block::Block(const ModelConfig& config, const LayerConfig& spec, int64_t layer,
             const parallel::SequenceSplit& split)
    : layer_(layer),
      kind_(spec.mixer.kind),
      has_window_(spec.window > 0),
      selection_(spec.mixer.selection),
      split_(split),
      residual_scale_(add_attr("residual_scale", config.residual_scale)),
      mixer_input_norm_(add_norm(spec.norms.mixer_input, config)),
      mixer_(adopt_child(spec.mixer.name, make_mixer(config, spec, split))),
      mixer_output_norm_(add_norm(spec.norms.mixer_output, config)),
      mlp_input_norm_(add_norm(spec.norms.mlp_input, config)),
      mlp_output_norm_(add_norm(spec.norms.mlp_output, config)) {
  if (!spec.output_scale.empty())
    output_scale_ = &add_state(spec.output_scale, unallocated({1})).start_at(1);
  if (!spec.has_experts) {
    mlp_ = &adopt_child("mlp", make_mlp(config, spec, config.dense_size, split.tensor));
    return;
  }
  experts_input_norm_ = add_norm(spec.norms.experts_input, config);
  experts_output_norm_ = add_norm(spec.norms.experts_output, config);
  shared_output_norm_ = add_norm(spec.norms.shared_output, config);
  auto& moe = add_child<nn::Module>("mlp");
  router_ = &moe.adopt_child("gate", make_router(config));
  experts_ = &moe.add_child<Experts>("experts", config);
  if (config.shared_size > 0) {
    mlp_ = &moe.adopt_child("shared_experts",
                            make_mlp(config, spec, config.shared_size, split.tensor));
    if (config.gates_shared)
      shared_gate_ = &moe.add_child<Linear>("shared_expert_gate", config.hidden_size, 1);
  }
}

TokenLayer* Block::add_norm(const std::string& name, const ModelConfig& config) {
  return name.empty() ? nullptr : &adopt_child(name, make_norm(config));
}

BlockOutput Block::forward(const Tensor& x_BSD, const BlockContext& context, BlockRunner& runner) {
  const Input in{x_BSD,
                 context.rope.cos,
                 context.rope.sin,
                 runner.expert_bias(layer_),
                 context.positions_BS,
                 context.is_token_BS,
                 select_keys(x_BSD, context)};
  BlockOutput out = context.cache ? extend(in, context, runner) : run_or_recompute(in, runner);
  out.keys_BSK = in.keys_BSK;
  return out;
}

Tensor Block::select_keys(const Tensor& x_BSD, const BlockContext& context) const {
  const int64_t length = context.cache ? context.cache->length : x_BSD.size(1) * split_.size();
  const bool sees_all = selection_.count == 0 || length <= selection_.count;
  if (selection_.is_shared) {
    require(sees_all || context.keys_BSK.defined(),
            "layer {} shares the keys that an earlier layer selects, so it can run apart from that "
            "one only on up to index_topk = {} tokens, not {}",
            layer_, selection_.count, length);
    return context.keys_BSK;
  }
  if (selection_.count == 0 || (sees_all && !context.cache)) return {};
  const at::NoGradGuard no_grad;
  return mixer_.select(normed_by(mixer_input_norm_, x_BSD),
                       {context.rope.cos, context.rope.sin, context.positions_BS,
                        context.cache ? &context.cache->layers.at(layer_) : nullptr});
}

BlockOutput Block::run_or_recompute(const Input& in, BlockRunner& runner) {
  if (!runner.recomputes(layer_)) return run(in, runner, Tail());
  const auto whole = [this, &runner](const Tensors& inputs, const Tail& tail) {
    return to_tensors(run(from_tensors<Input>(inputs), runner, tail));
  };
  return from_tensors<BlockOutput>(compile::checkpoint_with_tail(whole, to_tensors(in)));
}

BlockOutput Block::run(const Input& in, BlockRunner& runner, const Tail& tail) {
  if (!router_) return {tail.feed(runner.regions.dense(*this), *this, in)};
  return add_experts(runner.regions.before(*this)(*this, in), runner, tail);
}

BlockOutput Block::extend(const Input& in, const BlockContext& context, BlockRunner& runner) {
  const Tensor mixed_BSD = mixer_.extend(normed_by(mixer_input_norm_, in.x_BSD), context.rope,
                                         context.cache->layers.at(layer_), in.keys_BSK);
  const Tensor residual_BSD = add(in.x_BSD, mixed_BSD, mixer_output_norm_);
  if (!router_) return {add_mlp(residual_BSD)};
  // Nothing is trained, so the routing's losses and loads are not summed.
  const Tensor normed_BSD = experts_input(residual_BSD);
  const Routing routing =
      router_->inspect(router_input(residual_BSD, normed_BSD).flatten(0, 1), in.expert_bias_E);
  return add_experts(
      {residual_BSD, normed_BSD, routing.choice_TK, routing.gate_TK.to(normed_BSD.scalar_type())},
      runner, Tail());
}

BlockOutput Block::add_experts(const RoutedTokens& routed, BlockRunner& runner, const Tail& tail) {
  // The backward of a sum reads neither term, so only a norm needs the experts' results.
  const auto [y_TD, dropped] =
      runner.run_experts(*experts_, routed.normed_BSD, routed.choice_TK, routed.gate_TK,
                         mlp_output_norm_ || experts_output_norm_ ? Tail() : tail);
  const CombinedTokens combined{routed.residual_BSD, y_TD,
                                mlp_ && !experts_input_norm_ ? routed.normed_BSD : Tensor()};
  return {.x_BSD = tail.feed(runner.regions.after(*this), *this, combined),
          .sums_N = routed.sums_N,
          .load_E = routed.load_E,
          .dropped = dropped,
          .router_input_BSD = runner.returns_router_input
                                  ? router_input(routed.residual_BSD, routed.normed_BSD)
                                  : Tensor()};
}

Tensor Block::dense(const Input& in) const { return add_mlp(add_mixer(in)); }

Block::RoutedTokens Block::before(const Input& in) const { return route(add_mixer(in), in); }

Tensor Block::after(const CombinedTokens& in) const {
  const Tensor y_BSD = normed_by(experts_output_norm_, in.experts_TD.view_as(in.residual_BSD));
  return add_last(in.residual_BSD, mlp_ ? y_BSD + shared_experts(in) : y_BSD);
}

Tensor Block::experts_input(const Tensor& residual_BSD) const {
  return normed_by(experts_input_norm_ ? experts_input_norm_ : mlp_input_norm_, residual_BSD);
}

Tensor Block::router_input(const Tensor& residual_BSD, const Tensor& normed_BSD) const {
  return experts_input_norm_ ? residual_BSD : normed_BSD;
}

Tensor Block::shared_experts(const CombinedTokens& in) const {
  const Tensor x_BSD =
      experts_input_norm_ ? normed_by(mlp_input_norm_, in.residual_BSD) : in.normed_BSD;
  const Tensor y_BSD = normed_by(shared_output_norm_, (*mlp_)(x_BSD));
  return shared_gate_ ? y_BSD * (*shared_gate_)(x_BSD).sigmoid() : y_BSD;
}

Tensor Block::add_mixer(const Input& in) const {
  const Tensor mixed_BSD =
      run_mixer(mixer_, normed_by(mixer_input_norm_, in.x_BSD),
                {in.cos, in.sin, in.positions_BS, nullptr, in.keys_BSK}, split_);
  return add(in.x_BSD, mixed_BSD, mixer_output_norm_);
}

Tensor Block::add_mlp(const Tensor& residual_BSD) const {
  return add_last(residual_BSD, (*mlp_)(normed_by(mlp_input_norm_, residual_BSD)));
}

Tensor Block::add_last(const Tensor& residual_BSD, const Tensor& y_BSD) const {
  const Tensor x_BSD = add(residual_BSD, y_BSD, mlp_output_norm_);
  return output_scale_ ? (x_BSD * **output_scale_).to(x_BSD.scalar_type()) : x_BSD;
}

Block::RoutedTokens Block::route(const Tensor& residual_BSD, const Input& in) const {
  const Tensor normed_BSD = experts_input(residual_BSD);
  const Routed routed = router_->forward(router_input(residual_BSD, normed_BSD), in.expert_bias_E,
                                         in.is_token_BS, split_);
  return {residual_BSD, normed_BSD, routed.choice_TK, routed.gate_TK, routed.sums_N, routed.load_E};
}

Tensor Block::add(const Tensor& residual_BSD, const Tensor& y_BSD, const TokenLayer* norm) const {
  const Tensor normed_BSD = normed_by(norm, y_BSD);
  if (kernels::unrecorded::suits({residual_BSD, normed_BSD}) &&
      residual_BSD.sizes() == normed_BSD.sizes())
    return kernels::unrecorded::add_scaled(residual_BSD, normed_BSD, *residual_scale_);
  return residual_BSD + scaled(normed_BSD, residual_scale_);
}

}  // namespace switchyard::models
