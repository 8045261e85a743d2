#include "models/block.h"

#include "compile/checkpoint.h"

namespace switchyard::models {
namespace {

using parallel::Route;

Tensors split_by_route(const Tensor& x_T, std::span<const Route> routes) {
  if (routes.size() == 1) return {x_T};
  std::vector<int64_t> lengths;
  for (const Route& route : routes) lengths.push_back(route.num_tokens);
  return x_T.split_with_sizes(lengths);
}

}  // namespace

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

Block::Block(const ModelConfig& config, int64_t layer, const parallel::SequenceSplit& split)
    : layer_(layer),
      attention_norm_(add_child<RmsNorm>("input_layernorm", config.hidden_size, config.norm_eps)),
      attention_(add_child<Attention>("self_attn", config, split)),
      moe_norm_(
          add_child<RmsNorm>("post_attention_layernorm", config.hidden_size, config.norm_eps)),
      mlp_(add_child<nn::Module>("mlp")),
      router_(mlp_.add_child<Router>("gate", config, split)),
      experts_(mlp_.add_child<Experts>("experts", config)) {}

Tensors Block::before(const Tensors& x_cos_sin) const {
  const auto given = [&](size_t i) { return i < x_cos_sin.size() ? x_cos_sin[i] : Tensor(); };
  const Tensor& x_BSD = x_cos_sin[0];
  const auto attend = [&](const auto&... positions_BS) {  // Hooks see no undefined tensor.
    return attention_(attention_norm_(x_BSD), x_cos_sin[1], x_cos_sin[2], positions_BS...);
  };
  const Tensor residual_BSD = x_BSD + (given(4).defined() ? attend(given(4)) : attend());
  const Tensor normed_BSD = moe_norm_(residual_BSD);
  const auto [choice_TK, gate_TK, aux_loss, load_E] =
      router_.forward(normed_BSD, given(3), given(5));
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

  const parallel::Itinerary plan = compile::remember([&] {
    return runner.dispatcher.plan(choice_TK.unflatten(0, normed_BSD.sizes().slice(0, 2)));
  });
  const Tensor x_TD = normed_BSD.flatten(0, 1);
  const Tensor y_TD = plan.in_rounds ? mix_in_rounds(x_TD, gate_TK, plan.routes, runner)
                                     : mix(x_TD, gate_TK, plan.routes, runner);

  return {runner.regions.after(*this, {residual_BSD, y_TD})[0], aux_loss, load_E, plan.dropped};
}

// The experts work on one run of tokens while the others travel.
Tensor Block::mix(const Tensor& x_TD, const Tensor& gate_TK, std::span<const Route> routes,
                  BlockRunner& runner) {
  const Tensors x = split_by_route(x_TD, routes);
  const Tensors gates = split_by_route(gate_TK, routes);
  std::vector<parallel::TokenDispatcher::Arriving<parallel::Dispatched>> coming;
  coming.reserve(routes.size());
  for (size_t i = 0; i < routes.size(); ++i)
    coming.push_back(runner.dispatcher.dispatch(x[i], gates[i], routes[i]));

  std::vector<parallel::TokenDispatcher::Arriving<Tensor>> returning;
  for (size_t i = 0; i < routes.size(); ++i) {
    const auto [x_UD, rows_R, gate_R, offsets_L] = std::exchange(coming[i], nullptr)();
    if (runner.mark_routed_tokens) {
      for (const Tensor& routed : {x_UD, rows_R, gate_R}) compile::mark_dynamic(routed, 0);
    }
    const Tensor y_UD = runner.regions.experts(*this, {x_UD, rows_R, gate_R, offsets_L})[0];
    returning.push_back(runner.dispatcher.combine(y_UD, routes[i]));
  }

  Tensors results;
  results.reserve(routes.size());
  for (const auto& arrive : returning) results.push_back(arrive());
  return results.size() == 1 ? results[0] : at::cat(results);
}

// Each round is a checkpoint of its own, so only one round's rows exist at a time.
Tensor Block::mix_in_rounds(const Tensor& x_TD, const Tensor& gate_TK,
                            std::span<const Route> routes, BlockRunner& runner) {
  return compile::run_once([&] {
    const Tensors x = split_by_route(x_TD, routes);
    const Tensors gates = split_by_route(gate_TK, routes);
    Tensors results;
    for (size_t i = 0; i < routes.size(); ++i) {
      const auto round = [this, &runner, route = routes[i]](const Tensors& in) {
        return Tensors{mix(in[0], in[1], {&route, 1}, runner)};
      };
      results.push_back(compile::checkpoint(round, {x[i], gates[i]})[0]);
    }
    return Tensors{at::cat(results)};
  })[0];
}

BlockOutput Block::forward(const Tensor& x_BSD, const Rope& rope, BlockRunner& runner,
                           const Tensor& positions_BS, const Tensor& is_token_BS) {
  const Tensor& bias_LE = runner.expert_bias_LE;
  Tensors inputs{x_BSD,        rope.cos,   rope.sin, bias_LE.defined() ? bias_LE[layer_] : Tensor(),
                 positions_BS, is_token_BS};
  while (!inputs.back().defined()) inputs.pop_back();
  const auto whole = [this, &runner](const Tensors& x_cos_sin) { return run(x_cos_sin, runner); };
  const bool checkpointed =
      runner.checkpoint_every > 0 && (layer_ + 1) % runner.checkpoint_every == 0;
  const Tensors out = checkpointed ? compile::checkpoint(whole, inputs) : whole(inputs);
  return {out[0], out[1], out[2], out[3]};
}

}  // namespace switchyard::models
