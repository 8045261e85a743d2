#include "compile/passes/loops.h"

namespace switchyard::compile {
namespace {

Sizes all_but_last(const Sizes& sizes) { return {sizes.begin(), sizes.end() - 1}; }

// The first is at the back.
Sizes stack_without_ones(const Sizes& sizes) {
  Sizes stack(sizes.rbegin(), sizes.rend());
  std::erase(stack, Expr(1));
  return stack;
}

// Sets `size`, or says whether it is that already.
bool agree_on(std::optional<Expr>& size, const Expr& value) {
  if (!size) size = value;
  return *size == value;
}

}  // namespace

bool is_per_row(const Node& node) {
  const Sizes& shape = node.scalarized->shape;
  return shape.empty() || shape.back() == 1;
}

std::optional<Sizes> common_split(const Sizes& a, const Sizes& b) {
  Sizes first = stack_without_ones(a);
  Sizes second = stack_without_ones(b);
  Sizes split;
  const auto take_from_both = [&](Sizes& whole, Sizes& larger) {
    const Expr rest = whole.back() == larger.back() ? 1 : floordiv(larger.back(), whole.back());
    if (rest * whole.back() != larger.back()) return false;
    split.push_back(whole.back());
    whole.pop_back();
    larger.pop_back();
    if (rest != 1) larger.push_back(rest);
    return true;
  };
  while (!first.empty() && !second.empty()) {
    if (!take_from_both(first, second) && !take_from_both(second, first)) return std::nullopt;
  }
  split.insert(split.end(), first.rbegin(), first.rend());
  split.insert(split.end(), second.rbegin(), second.rend());
  return split;
}

std::optional<Loop> common_loop(const Graph& graph, const Group& group) {
  Loop loop;
  std::optional<Expr> elements;
  std::optional<Expr> rows;
  Sizes natural_rows;  // Those that each node with columns would have alone.
  std::vector<const Sizes*> seen;
  for (const int n : group) {
    const Scalarized& node = *graph.nodes[n].scalarized;
    const bool reduces = node.reduction != Reduction::kNone || node.sums_rows;
    if (reduces && !agree_on(rows, product(all_but_last(node.shape)))) return std::nullopt;
    if (std::ranges::any_of(seen, [&](const Sizes* shape) { return *shape == node.shape; }))
      continue;
    seen.push_back(&node.shape);
    const bool per_row = is_per_row(graph.nodes[n]);
    const std::optional<Sizes> split = common_split(loop.sizes, node.shape);
    if (!split || !agree_on(per_row ? rows : elements, product(node.shape))) return std::nullopt;
    loop.sizes = *split;
    if (!per_row) natural_rows.push_back(product(all_but_last(node.shape)));
  }
  if (loop.sizes.empty()) loop.sizes = {1};
  if (!rows || !elements) return loop;
  // Work per sequence, say, would leave too few rows for the threads to share.
  if (std::ranges::count(natural_rows, *rows) == 0) return std::nullopt;
  size_t row_dims = 0;
  for (Expr count = 1; count != *rows;) count = count * loop.sizes.at(row_dims++);
  loop.row_dims = row_dims;
  return loop;
}

Sizes strides_along(const Sizes& loop, const Layout& operand) {
  Sizes strides(loop.size());
  size_t end = 0;
  for (size_t d = 0; d < operand.sizes.size(); ++d) {
    const size_t first = end;
    for (Expr covered = 1; covered != operand.sizes[d];) covered = covered * loop.at(end++);
    Expr step = operand.strides[d];
    for (size_t part = end; part-- > first;) strides[part] = std::exchange(step, step * loop[part]);
  }
  return strides;
}

Sizes result_strides(const Sizes& loop, const Node& node, const Graph& graph) {
  const Scalarized& work = *node.scalarized;
  if (work.sums_rows) return strides_along(loop, {work.shape, {0, 1}, 0});
  return strides_along(loop,
                       {work.reduction == Reduction::kNone ? work.shape : all_but_last(work.shape),
                        graph.values[node.outputs[0]].layout.strides, 0});
}

}  // namespace switchyard::compile
