#include "compile/partition.h"

#include <limits>
#include <queue>

namespace switchyard::compile {
namespace {

// Edmonds and Karp's maximum flow. Regions have a few hundred values.
class FlowNetwork {
 public:
  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 4;

  explicit FlowNetwork(size_t vertices) : edges_of_(vertices) {}

  void connect(int from, int to, int64_t capacity) {
    edges_of_[from].push_back(static_cast<int>(edges_.size()));
    edges_.push_back({to, capacity});
    edges_of_[to].push_back(static_cast<int>(edges_.size()));
    edges_.push_back({from, 0});  // Edge i ^ 1 is the reverse of edge i.
  }

  // The sink's side of the minimum cut that lies nearest to the sink.
  std::vector<bool> cut(int source, int sink) {
    while (true) {
      const std::vector<int> next = paths_to(sink);
      if (next[source] < 0) {
        std::vector<bool> side(next.size());
        for (size_t v = 0; v < next.size(); ++v) side[v] = next[v] >= 0;
        return side;
      }
      int64_t flow = kUnlimited;
      for (int v = source; v != sink; v = edges_[next[v]].to) {
        flow = std::min(flow, edges_[next[v]].room);
      }
      for (int v = source; v != sink; v = edges_[next[v]].to) {
        edges_[next[v]].room -= flow;
        edges_[next[v] ^ 1].room += flow;
      }
    }
  }

 private:
  struct Edge {
    int to;
    int64_t room;
  };

  // For each vertex, the first edge of a shortest path to `sink` with room left, or -1.
  std::vector<int> paths_to(int sink) const {
    std::vector<int> next(edges_of_.size(), -1);
    next[sink] = 0;
    for (std::queue<int> open({sink}); !open.empty(); open.pop()) {
      for (const int edge : edges_of_[open.front()]) {
        const int from = edges_[edge].to;
        if (next[from] >= 0 || edges_[edge ^ 1].room == 0) continue;
        next[from] = edge ^ 1;
        open.push(from);
      }
    }
    return next;
  }

  std::vector<Edge> edges_;
  std::vector<std::vector<int>> edges_of_;
};

std::vector<ValueId> choose_saved(const Graph& forward, const Graph& backward,
                                  const JointGraph& joint, const std::vector<ValueId>& resident,
                                  Bindings hints) {
  const int count = static_cast<int>(forward.values.size());
  // A value is an edge from `made` to `used`. Cutting that edge saves it.
  const auto made = [](ValueId id) { return 2 * id; };
  const auto used = [](ValueId id) { return 2 * id + 1; };
  const int source = 2 * count;
  const int sink = source + 1;
  FlowNetwork network(sink + 1);

  std::vector<bool> in_memory(count);     // The forward writes it out whether or not it is saved.
  std::vector<bool> needed_whole(count);  // Repeating it would mean writing it out again.
  for (const ValueId id : values_of(joint.outputs)) in_memory[id] = true;
  for (const Node& node : forward.nodes) {
    for (const ValueId id : node.reads()) in_memory[id] = in_memory[id] || !node.scalarized;
  }
  for (const ValueId id : values_of(joint.gradients))
    network.connect(used(id), sink, network.kUnlimited);
  for (const Node& node : backward.nodes) {
    for (const ValueId id : node.reads()) {
      network.connect(used(id), sink, network.kUnlimited);
      needed_whole[id] = needed_whole[id] || !node.scalarized;
    }
  }

  // The first call may have had no rows at all, and must not make them look free.
  std::vector<int64_t> typical(hints.begin(), hints.end());
  for (int64_t& size : typical) size = std::max<int64_t>(size, 64);
  const std::vector<int> producers = forward.producers();
  std::vector<ValueId> candidates;
  for (ValueId id = 0; id < count; ++id) {
    const Node* node = producers[id] < 0 ? nullptr : &forward.nodes[producers[id]];
    if (node == nullptr && std::ranges::count(joint.inputs, id) == 0) continue;
    candidates.push_back(id);
    const bool fused = node != nullptr && node->scalarized;
    if (fused && node->scalarized->reduction == Reduction::kNone && !needed_whole[id]) {
      for (const ValueId read : node->reads())
        network.connect(used(read), made(id), network.kUnlimited);
    } else {
      network.connect(source, made(id), network.kUnlimited);
    }
    const Value& value = forward.values[id];
    const int64_t bytes = std::abs(product(value.layout.sizes).eval(typical)) *
                          static_cast<int64_t>(at::elementSize(value.dtype));
    const int64_t passes =
        std::ranges::count(resident, id) > 0 ? 0 : (fused && !in_memory[id] ? 2 : 1);
    network.connect(made(id), used(id), 1 + passes * bytes);
  }

  const std::vector<bool> in_backward = network.cut(source, sink);
  std::erase_if(candidates,
                [&](ValueId id) { return in_backward[made(id)] || !in_backward[used(id)]; });
  return candidates;
}

}  // namespace

Partition partition(const JointGraph& joint, const std::vector<ValueId>& resident, Bindings hints) {
  const auto boundary = joint.graph.nodes.begin() + static_cast<ptrdiff_t>(joint.forward_nodes);
  const std::vector<ValueId> gradients = values_of(joint.gradients);
  Partition parts{{joint.graph.values, {joint.graph.nodes.begin(), boundary}},
                  {joint.graph.values, {boundary, joint.graph.nodes.end()}}};
  parts.backward.remove_dead_nodes(gradients);
  parts.saved = choose_saved(parts.forward, parts.backward, joint, resident, hints);

  std::vector<Node> repeatable;
  std::ranges::copy_if(parts.forward.nodes, std::back_inserter(repeatable),
                       [](const Node& node) { return node.scalarized.has_value(); });
  parts.backward.nodes.insert(parts.backward.nodes.begin(), repeatable.begin(), repeatable.end());
  parts.backward.remove_dead_nodes(gradients, parts.saved);

  std::vector<ValueId> results = values_of(joint.outputs);
  results.insert(results.end(), parts.saved.begin(), parts.saved.end());
  parts.forward.remove_dead_nodes(results);
  return parts;
}

}  // namespace switchyard::compile
