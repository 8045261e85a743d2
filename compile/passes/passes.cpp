#include "compile/passes/passes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <unordered_map>

#include "compile/ir/graph_check.h"
#include "compile/passes/fold_casts.h"
#include "compile/passes/fuse_routing.h"
#include "compile/passes/join_matmuls.h"
#include "compile/passes/scalarize.h"
#include "compile/passes/sink_flips.h"
#include "compile/passes/split_column_sums.h"

namespace switchyard::compile {
namespace {

Argument size_list(const Sizes& sizes) {
  Argument::List list{c10::SymIntType::get(), {}};
  for (const Expr& size : sizes) list.items.push_back({size});
  return {std::move(list)};
}

struct NamedPass {
  const char* name;
  void (*run)(JointGraph&, Saving);
  bool needs_kernels = false;
};

template <void (*Pass)(JointGraph&)>
void plain(JointGraph& joint, Saving /*saving*/) {
  Pass(joint);
}

constexpr NamedPass kPasses[] = {
    {"functionalize", plain<functionalize>},
    {"remove_dead_work", plain<remove_dead_work>},
    {"remove_repeated_work", plain<remove_repeated_work>},
    {"fuse_routing", plain<fuse_routing>},
    {"fold_casts",
     [](JointGraph& joint, Saving saving) {
       fold_casts(joint,
                  saving == Saving::kLikeEager ? held_by_caller(joint) : std::vector<ValueId>());
     }},
    {"join_matmuls", plain<join_matmuls>, true},
    {"scalarize", [](JointGraph& joint, Saving) { scalarize(joint.graph); }, true},
    {"sink_flips", plain<sink_flips>, true},
    {"split_column_sums", plain<split_column_sums>, true},
};

}  // namespace

void functionalize(JointGraph& joint) {
  Graph& graph = joint.graph;
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (node.write != Write::kInPlace) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    node.write = Write::kToCopy;
    const View part = std::get<View>(node.arguments[0].content);
    const Value buffer = graph.values[part.value];
    if (part.layout == buffer.layout) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const ValueId written =
        graph.add_value({buffer.dtype, buffer.device, Layout::contiguous(part.layout.sizes)});
    Node scatter{
        .op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::as_strided_scatter", ""),
        .arguments = {{graph.whole(part.value)},
                      {graph.whole(written)},
                      size_list(part.layout.sizes),
                      size_list(part.layout.strides),
                      {part.layout.offset}},
        .outputs = std::exchange(node.outputs, {written}),
        .write = Write::kToPart,
        .in_backward = node.in_backward,
        .checkpointed = node.checkpointed,
        .serves = node.serves};
    graph.nodes.push_back(std::move(node));
    graph.nodes.push_back(std::move(scatter));
  }
}

void remove_dead_work(JointGraph& joint) { joint.graph.remove_dead_nodes(joint.results()); }

void remove_repeated_work(JointGraph& joint) {
  Graph& graph = joint.graph;
  const std::vector<ValueId> results = joint.results();
  std::vector<ValueId> renamed(graph.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::unordered_map<std::string, std::vector<ValueId>> computed;
  for (Node& node : std::exchange(graph.nodes, {})) {
    for (Argument& argument : node.arguments) {
      argument.change_each([&](Argument& item) {
        if (auto* view = std::get_if<View>(&item.content)) view->value = renamed[view->value];
      });
    }
    // The caller may write to a result, so each keeps a buffer of its own.
    const auto is_result = [&](ValueId id) { return contains(results, id); };
    if (node.ordered || std::ranges::any_of(node.outputs, is_result)) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const auto [first, is_new] = computed.emplace(
        fmt::format("{} {} {}", node.in_backward, node.serves, graph.call_text(node)),
        node.outputs);
    if (is_new) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kNoValue) renamed[node.outputs[i]] = first->second[i];
    }
  }
}

void run_passes(JointGraph& joint, Bindings hints, bool fuse, Saving saving, std::string* log) {
  std::string before = log == nullptr ? "" : joint.graph.str();
  if (log != nullptr) *log += "traced:\n" + before;
  for (const NamedPass& pass : kPasses) {
    if (pass.needs_kernels && !fuse) continue;
    pass.run(joint, saving);
    check_graph(joint.graph, joint.given(), joint.results(), hints, pass.name);
    if (log == nullptr) continue;
    const std::string after = joint.graph.str();
    *log += fmt::format("after {}:{}", pass.name, after == before ? " the same\n" : "\n" + after);
    before = after;
  }
}

}  // namespace switchyard::compile
