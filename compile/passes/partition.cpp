#include "compile/passes/partition.h"

#include <cmath>

#include "compile/ir/graph_check.h"
#include "compile/ir/op_traits.h"
#include "compile/passes/min_cut.h"

namespace switchyard::compile {
namespace {

constexpr int64_t kNever = FlowNetwork::kUnlimited;

// Chooses the values to save. In its network, a node or a value is on the sink's side if the
// backward has it. Cutting the edge into a value saves it; cutting the one into a node repeats it.
class Cutter {
 public:
  Cutter(const JointGraph& joint, const Partition& halves, const std::vector<ValueId>& resident,
         Bindings hints)
      : forward_(halves.forward),
        inputs_(joint.inputs),
        resident_(resident),
        typical_(hints.begin(), hints.end()),
        in_memory_(forward_.values.size()),
        needed_whole_(forward_.values.size()) {
    // The first call may have had no rows at all, and must not make them look free.
    for (int64_t& size : typical_) size = size == 0 || size == 1 ? 64 : size;
    std::erase(inputs_, kNoValue);
    for (const ValueId id : values_of(joint.outputs)) in_memory_[id] = true;
    for (const Node& node : forward_.nodes) {
      for (const ValueId id : node.reads()) in_memory_[id] = in_memory_[id] || !node.scalarized;
    }
    needed_ = values_of(joint.gradients);
    for (const Node& node : halves.backward.nodes) {
      for (const ValueId id : node.reads()) {
        needed_.push_back(id);
        needed_whole_[id] = needed_whole_[id] || !node.scalarized;
      }
    }
  }

  // No cut saves one of `values`, unless the traced backward reads it.
  void avoid(std::vector<ValueId> values) {
    avoided_ = std::move(values);
    std::erase_if(avoided_, [&](ValueId id) { return contains(needed_, id); });
  }

  // Repeats what fuses into the backward's kernels, and what the code checkpointed. A value that
  // would not otherwise reach memory costs a write as well as a read. One that a matmul reads is
  // written again only if it is larger than every argument, as an MLP's hidden layer is.
  std::vector<ValueId> fused() const {
    int64_t largest = 0;
    for (const ValueId id : inputs_) largest = std::max(largest, bytes(id));
    const auto repeating = [&](const Node& node) -> int64_t {
      if (node.checkpointed) return 0;
      if (!node.scalarized || node.scalarized->reduction != Reduction::kNone ||
          node.scalarized->sums_rows)
        return kNever;
      if (!needed_whole_[node.outputs[0]]) return 0;
      const int64_t size = bytes(node.outputs[0]);
      return size > largest ? size / 2 : kNever;
    };
    return cut(repeating, /*count_writes=*/true);
  }

  std::vector<ValueId> by_operator() const {
    return cut(
        [](const Node& node) { return is_costly(node.op) && !node.checkpointed ? kNever : 1; },
        false);
  }

  // Puts a price in bytes on work, and finds the highest at which the budget is still met.
  std::vector<ValueId> within(double budget) const {
    std::vector<ValueId> most = fused();
    if (budget >= 1) return most;
    const auto at_price = [&](double price) {
      double nudge = 1;  // Nodes of equal cost would otherwise change sides all at once.
      return cut(
          [&](const Node& node) {
            if (is_costly(node.op)) nudge *= 1.01;
            return std::llround(
                       std::min(price * nudge * estimate_work(node, forward_, typical_), 1e15)) +
                   1;
          },
          false);
    };
    std::vector<ValueId> best = at_price(0);
    const double allowed = std::lerp(bytes(best), bytes(most), budget);
    double exponent = -10;
    for (int round = 0; round < 11; ++round) {
      std::vector<ValueId> saved = at_price(std::exp2(exponent));
      const bool fits = bytes(saved) <= allowed;
      if (fits) best = std::move(saved);
      exponent += std::ldexp(fits ? 10 : -10, -round);
    }
    return best;
  }

 private:
  int64_t bytes(ValueId id) const {
    if (contains(resident_, id)) return 0;
    const Value& value = forward_.values[id];
    return std::abs(product(value.layout.sizes).eval(typical_)) *
           static_cast<int64_t>(at::elementSize(value.dtype));
  }

  double bytes(const std::vector<ValueId>& ids) const {
    double sum = 0;
    for (const ValueId id : ids) sum += static_cast<double>(bytes(id));
    return sum;
  }

  std::vector<ValueId> cut(c10::function_ref<int64_t(const Node&)> repeating,
                           bool count_writes) const {
    const int source = static_cast<int>(forward_.values.size() + forward_.nodes.size());
    const int sink = source + 1;
    FlowNetwork network(sink + 1);
    std::vector<std::pair<int, ValueId>> candidates;  // Each with the vertex that makes it.
    const auto offer = [&](int maker, ValueId id, int64_t passes) {
      candidates.emplace_back(maker, id);
      network.connect(maker, id, contains(avoided_, id) ? kNever : 1 + passes * bytes(id));
    };
    for (const ValueId id : inputs_) offer(source, id, 1);
    int vertex = static_cast<int>(forward_.values.size());
    for (const Node& node : forward_.nodes) {
      network.connect(source, vertex, node.ordered ? kNever : repeating(node));
      for (const ValueId id : node.reads()) network.connect(id, vertex, kNever);
      for (const ValueId id : node.outputs) {
        if (id != kNoValue)
          offer(vertex, id, count_writes && node.scalarized && !in_memory_[id] ? 2 : 1);
      }
      ++vertex;
    }
    for (const ValueId id : needed_) network.connect(id, sink, kNever);

    const std::vector<bool> in_backward = network.cut(source, sink);
    std::vector<ValueId> saved;
    for (const auto& [maker, id] : candidates) {
      if (!in_backward[maker] && in_backward[id]) saved.push_back(id);
    }
    return saved;
  }

  const Graph& forward_;
  std::vector<ValueId> inputs_;
  const std::vector<ValueId>& resident_;
  std::vector<int64_t> typical_;
  std::vector<ValueId> needed_;
  std::vector<ValueId> avoided_;
  std::vector<bool> in_memory_;     // The forward writes it out whether or not it is saved.
  std::vector<bool> needed_whole_;  // Repeating it would mean writing it out again.
};

std::vector<ValueId> joined(std::vector<ValueId> ids, const std::vector<ValueId>& more) {
  ids.insert(ids.end(), more.begin(), more.end());
  std::erase(ids, kNoValue);
  return ids;
}

}  // namespace

std::vector<ValueId> held_by_caller(const JointGraph& joint) {
  std::vector<ValueId> held = values_of(joint.outputs);
  held.resize(held.size() - joint.written_inputs.size());
  for (size_t i = 0; i < joint.inputs.size(); ++i) {
    if (std::ranges::count(joint.written_inputs, i) == 0) held.push_back(joint.inputs[i]);
  }
  return held;
}

Partition partition(const JointGraph& joint, const std::vector<ValueId>& resident,
                    const Recompute& recompute, Saving saving, Bindings hints) {
  Partition parts{{joint.graph.values}, {joint.graph.values}};
  for (const Node& node : joint.graph.nodes)
    (node.in_backward ? parts.backward : parts.forward).nodes.push_back(node);
  const std::vector<ValueId> gradients = values_of(joint.gradients);
  parts.backward.remove_dead_nodes(gradients);
  Cutter cutter(joint, parts, resident, hints);
  if (saving == Saving::kLikeEager && recompute.mode == Recompute::Mode::kFused)
    cutter.avoid(held_by_caller(joint));
  parts.saved =
      recompute.mode == Recompute::Mode::kByOperator
          ? cutter.by_operator()
          : cutter.within(recompute.mode == Recompute::Mode::kBudget ? recompute.memory_budget : 1);

  std::vector<Node> repeatable;
  std::ranges::copy_if(parts.forward.nodes, std::back_inserter(repeatable),
                       [](const Node& node) { return !node.ordered; });
  parts.backward.nodes.insert(parts.backward.nodes.begin(), repeatable.begin(), repeatable.end());
  parts.backward.remove_dead_nodes(gradients, parts.saved);
  const std::vector<ValueId> results = joined(values_of(joint.outputs), parts.saved);
  parts.forward.remove_dead_nodes(results);

  check_graph(parts.forward, joint.inputs, results, hints, "partition");
  check_graph(parts.backward, joined(joint.tangents, parts.saved), gradients, hints, "partition");
  return parts;
}

}  // namespace switchyard::compile
