#include "compile/passes/fusion.h"

#include <numeric>
#include <set>

namespace switchyard::compile {
namespace {

class Fuser {
 public:
  explicit Fuser(const Graph& graph)
      : graph_(graph),
        producers_(graph.producers()),
        group_of_(graph.nodes.size()),
        groups_(graph.nodes.size()),
        after_(graph.nodes.size()) {
    int last_ordered = -1;
    for (int n = 0; n < std::ssize(graph.nodes); ++n) {
      group_of_[n] = n;
      groups_[n] = {n};
      for (const ValueId id : graph.nodes[n].reads()) {
        if (producers_[id] >= 0) after_[n].push_back(producers_[id]);
      }
      if (!graph.nodes[n].ordered) continue;
      if (last_ordered >= 0) after_[n].push_back(last_ordered);
      last_ordered = n;
    }
  }

  std::vector<Group> run() {
    // First keep results out of memory, then share reads. Each merge can allow others.
    // Nodes of one shape go first, so that a reshaped neighbour never keeps them apart.
    for (const bool may_reshape : {false, true}) {
      may_reshape_ = may_reshape;
      while (merge_producers() || merge_siblings()) {
      }
    }
    std::vector<Group> order;
    std::vector<bool> placed(groups_.size());
    for (int n = 0; n < std::ssize(group_of_); ++n) place(group_of_[n], placed, order);
    return order;
  }

 private:
  bool merge_producers() {
    bool merged = false;
    for (int n = 0; n < std::ssize(after_); ++n) {
      for (const int producer : after_[n]) merged |= try_merge(group_of_[producer], group_of_[n]);
    }
    return merged;
  }

  bool merge_siblings() {
    std::vector<std::vector<int>> readers(graph_.values.size());
    bool merged = false;
    for (int n = 0; n < std::ssize(after_); ++n) {
      for (const ValueId id : graph_.nodes[n].reads()) {
        for (const int other : readers[id]) merged |= try_merge(group_of_[other], group_of_[n]);
        readers[id].push_back(n);
      }
    }
    return merged;
  }

  bool try_merge(int a, int b) {
    if (a == b || !graph_.nodes[groups_[a][0]].scalarized ||
        !graph_.nodes[groups_[b][0]].scalarized) {
      return false;
    }
    if (device(a) != device(b) || !(may_reshape_ || have_one_shape(a, b))) return false;
    Group both;
    std::ranges::merge(groups_[a], groups_[b], std::back_inserter(both));
    const std::optional<Loop> loop = common_loop(graph_, both);
    if (!loop || !reads_in_step(a, b, loop->sizes) || !reads_in_step(b, a, loop->sizes) ||
        waits_indirectly(a, b) || waits_indirectly(b, a)) {
      return false;
    }
    for (const int n : groups_[b]) group_of_[n] = a;
    groups_[a] = std::move(both);
    groups_[b].clear();
    return true;
  }

  at::Device device(int group) const {
    return graph_.values[graph_.nodes[groups_[group][0]].outputs[0]].device;
  }

  // Its last size is 1 if all the work is per row.
  Sizes shape(int group) const {
    for (const int n : groups_[group]) {
      if (!is_per_row(graph_.nodes[n])) return graph_.nodes[n].scalarized->shape;
    }
    const Sizes& sizes = graph_.nodes[groups_[group][0]].scalarized->shape;
    return sizes.empty() ? Sizes{1} : sizes;
  }

  bool have_one_shape(int a, int b) const {
    Sizes x = shape(a);
    Sizes y = shape(b);
    if (x.back() == 1 || y.back() == 1) x.back() = y.back() = 1;
    return x == y;
  }

  // Whether `reader` only ever wants the element that `writer` makes in the same iteration.
  bool reads_in_step(int reader, int writer, const Sizes& loop) const {
    for (const int n : groups_[reader]) {
      for (const View& operand : graph_.nodes[n].scalarized->operands) {
        const int producer = producers_[operand.value];
        if (producer < 0 || group_of_[producer] != writer) continue;
        if (operand.layout.offset != 0 ||
            strides_along(loop, operand.layout) !=
                result_strides(loop, graph_.nodes[producer], graph_)) {
          return false;
        }
      }
    }
    return true;
  }

  std::set<int> inputs_of(int group) const {
    std::set<int> inputs;
    for (const int n : groups_[group]) {
      for (const int earlier : after_[n]) inputs.insert(group_of_[earlier]);
    }
    inputs.erase(group);
    return inputs;
  }

  // Whether some third group has to run after `first` and before `last`.
  bool waits_indirectly(int last, int first) const {
    std::set<int> seen = inputs_of(last);
    seen.erase(first);
    for (std::vector<int> open(seen.begin(), seen.end()); !open.empty();) {
      const int group = open.back();
      open.pop_back();
      for (const int input : inputs_of(group)) {
        if (input == first) return true;
        if (seen.insert(input).second) open.push_back(input);
      }
    }
    return false;
  }

  void place(int group, std::vector<bool>& placed, std::vector<Group>& order) const {
    if (placed[group]) return;
    placed[group] = true;
    for (const int input : inputs_of(group)) place(input, placed, order);
    order.push_back(groups_[group]);
  }

  const Graph& graph_;
  std::vector<int> producers_;
  std::vector<int> group_of_;
  std::vector<Group> groups_;
  std::vector<std::vector<int>> after_;  // The nodes that each has to follow.
  bool may_reshape_ = false;
};

}  // namespace

std::vector<Group> fuse(const Graph& graph) { return Fuser(graph).run(); }

}  // namespace switchyard::compile
