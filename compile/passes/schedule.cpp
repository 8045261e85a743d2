#include "compile/passes/schedule.h"

#include <fmt/format.h>

#include <ranges>

#include "compile/ir/graph_check.h"

namespace switchyard::compile {
namespace {

void find_last_uses(const Graph& graph, const std::vector<ValueId>& results,
                    std::vector<Step>& steps) {
  std::vector<bool> needed_later(graph.values.size());
  for (const ValueId id : results) needed_later[id] = true;
  for (Step& step : std::views::reverse(steps)) {
    for (const int n : step.nodes) {
      std::vector<ValueId> touched = graph.nodes[n].reads();
      touched.insert(touched.end(), graph.nodes[n].outputs.begin(), graph.nodes[n].outputs.end());
      for (const ValueId id : graph.nodes[n].outputs) {
        if (id == kNoValue) continue;
        if (const auto& place = graph.values[id].place) touched.push_back(place->within);
      }
      for (const ValueId id : touched) {
        if (id == kNoValue || needed_later[id]) continue;
        needed_later[id] = true;
        step.last_uses.push_back(id);
      }
    }
  }
}

std::vector<std::pair<ValueId, ValueId>> may_share(const Graph& graph, const Step& step) {
  if (step.kernel) return step.kernel->may_share;
  const Node& node = graph.nodes[step.nodes[0]];
  if (node.write == Write::kNone) return {};
  const View& target = std::get<View>(node.arguments[0].content);
  const bool is_whole = target.layout == graph.values[target.value].layout &&
                        target.layout == graph.values[node.outputs[0]].layout;
  if (!is_whole || std::ranges::count(node.reads(), target.value) > 1) return {};
  return {{node.outputs[0], target.value}};
}

void reuse_buffers(const Graph& graph, std::vector<Step>& steps) {
  const std::vector<int> producers = graph.producers();
  for (Step& step : steps) {
    std::set<ValueId> taken;
    for (const auto& [result, operand] : may_share(graph, step)) {
      if (producers[operand] < 0 || !contains(step.last_uses, operand) || taken.contains(result) ||
          taken.contains(operand)) {
        continue;
      }
      taken.insert({result, operand});
      step.reuses.emplace_back(result, operand);
    }
  }
}

}  // namespace

std::vector<Step> schedule(const Graph& graph, const std::vector<ValueId>& results,
                           size_t num_symbols, const std::string& name) {
  std::vector<Step> steps;
  for (Group& group : fuse(graph)) steps.push_back({std::move(group)});
  find_last_uses(graph, results, steps);
  check_schedule(graph, steps, "fuse");

  for (size_t i = 0; i < steps.size(); ++i) {
    if (!graph.nodes[steps[i].nodes[0]].scalarized) continue;
    std::vector<bool> escapes(graph.values.size(), true);
    for (const ValueId id : steps[i].last_uses) escapes[id] = false;
    const at::Device device = graph.values[graph.nodes[steps[i].nodes[0]].outputs[0]].device;
    const auto generate = device.is_cpu() ? generate_cpu_kernel : generate_cuda_kernel;
    steps[i].kernel =
        generate(fmt::format("{}_{}", name, i), graph, steps[i].nodes, escapes, num_symbols);
  }
  reuse_buffers(graph, steps);
  check_schedule(graph, steps, "reuse_buffers");
  return steps;
}

void check_schedule(const Graph& graph, const std::vector<Step>& steps, std::string_view pass) {
  const std::vector<int> producers = graph.producers();
  std::vector<bool> done(graph.nodes.size());
  std::vector<bool> gone(graph.values.size());
  int last_ordered = -1;
  for (const Step& step : steps) {
    for (const int n : step.nodes) {
      const Node& node = graph.nodes[n];
      const auto is_there = [&](ValueId id) {
        return !gone[id] && (producers[id] < 0 || done[producers[id]]);
      };
      if (done[n] || !std::ranges::all_of(node.reads(), is_there) ||
          (node.ordered && std::exchange(last_ordered, n) > n)) {
        throw BrokenGraphError(pass, graph.call_text(node) + " runs out of turn");
      }
      done[n] = true;
    }
    for (const ValueId id : step.last_uses) gone[id] = true;
    for (const auto& [result, operand] : step.reuses) gone[operand] = true;
  }
  if (std::ranges::count(done, false) > 0) throw BrokenGraphError(pass, "a node never runs");
}

}  // namespace switchyard::compile
