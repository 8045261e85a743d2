#include "models/block_runner.h"

#include "compile/tail.h"

namespace switchyard::models {
namespace {

using compile::Tail;
using parallel::Route;

// "block.before", "sliding_block.before" or "conv_dense_block".
std::string region_name(const Block& block, bool has_window, const char* ending) {
  return (has_window ? "sliding_" : "") + (block.kind().empty() ? "" : block.kind() + "_") + ending;
}

template <typename Region, typename Method>
Region& find_or_add(std::map<std::string, Region>& regions, const std::string& name, Method method,
                    const compile::RegionOptions& options) {
  return regions.try_emplace(name, name, method, options).first->second;
}

Tensors split_by_route(const Tensor& x_T, std::span<const Route> routes) {
  if (routes.size() == 1) return {x_T};
  std::vector<int64_t> lengths;
  for (const Route& route : routes) lengths.push_back(route.num_tokens);
  return x_T.split_with_sizes(lengths);
}

// The experts work on one run of tokens while the others travel.
Tensor run_overlapped(BlockRunner& runner, Experts& experts, const Tensor& x_TD,
                      const Tensor& gate_TK, std::span<const Route> routes, const Tail& tail) {
  const Tensors x = split_by_route(x_TD, routes);
  const Tensors gates = split_by_route(gate_TK, routes);
  std::vector<parallel::TokenDispatcher::Arriving<parallel::Dispatched>> coming;
  coming.reserve(routes.size());
  for (size_t i = 0; i < routes.size(); ++i)
    coming.push_back(runner.dispatcher.dispatch(x[i], gates[i], routes[i]));

  std::vector<parallel::TokenDispatcher::Arriving<Tensor>> returning;
  for (size_t i = 0; i < routes.size(); ++i) {
    const parallel::Dispatched in = std::exchange(coming[i], nullptr)();
    if (runner.mark_routed_tokens) {
      for (const Tensor& routed : {in.x_UD, in.rows_R, in.gate_R, in.inverse_UK})
        compile::mark_dynamic(routed, 0);
    }
    const Tensor y_UD = tail.feed(runner.regions.experts, experts, in);
    tail.run([&] { returning.push_back(runner.dispatcher.combine(y_UD, routes[i])); });
  }

  return tail.result_of([&] {
    Tensors results;
    results.reserve(routes.size());
    for (const auto& arrive : returning) results.push_back(arrive());
    return results.size() == 1 ? results[0] : at::cat(results);
  });
}

// Each round is a checkpoint of its own, so only one round's rows exist at a time.
Tensor run_in_rounds(BlockRunner& runner, Experts& experts, const Tensor& x_TD,
                     const Tensor& gate_TK, std::span<const Route> routes, const Tail& tail) {
  const auto all_rounds = [&] {
    const Tensors x = split_by_route(x_TD, routes);
    const Tensors gates = split_by_route(gate_TK, routes);
    Tensors results;
    for (size_t i = 0; i < routes.size(); ++i) {
      const auto round = [&runner, &experts, route = routes[i]](const Tensors& in,
                                                                const Tail& of_round) {
        return Tensors{run_overlapped(runner, experts, in[0], in[1], {&route, 1}, of_round)};
      };
      results.push_back(compile::checkpoint_with_tail(round, {x[i], gates[i]})[0]);
    }
    return Tensors{at::cat(results)};
  };
  return tail.result_of([&] { return compile::run_once(all_rounds)[0]; });
}

}  // namespace

BlockRegions::BlockRegions(const compile::RegionOptions& options)
    : experts("block.experts", &Experts::run, options), options_(options) {}

BlockRegions::Dense& BlockRegions::dense(const Block& block) {
  return find_or_add(dense_, region_name(block, block.has_window(), "dense_block"), &Block::dense,
                     options_);
}

BlockRegions::Before& BlockRegions::before(const Block& block) {
  return find_or_add(before_, region_name(block, block.has_window(), "block.before"),
                     &Block::before, options_);
}

BlockRegions::After& BlockRegions::after(const Block& block) {
  return find_or_add(after_, region_name(block, false, "block.after"), &Block::after, options_);
}

std::vector<compile::RegionReport> BlockRegions::reports() const {
  std::vector<compile::RegionReport> all;
  const auto add = [&](const auto& region) {
    std::ranges::move(region.reports(), std::back_inserter(all));
  };
  for (const auto& [name, region] : before_) add(region);
  add(experts);
  for (const auto& [name, region] : after_) add(region);
  for (const auto& [name, region] : dense_) add(region);
  return all;
}

BlockRunner::Combined BlockRunner::run_experts(Experts& experts, const Tensor& x_BSD,
                                               const Tensor& choice_TK, const Tensor& gate_TK,
                                               const Tail& tail) {
  const parallel::DispatchPlan plan = compile::remember(
      [&] { return dispatcher.plan(choice_TK.unflatten(0, x_BSD.sizes().slice(0, 2))); });
  const auto run = plan.in_rounds ? run_in_rounds : run_overlapped;
  return {run(*this, experts, x_BSD.flatten(0, 1), gate_TK, plan.routes, tail), plan.dropped};
}

}  // namespace switchyard::models
