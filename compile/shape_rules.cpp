#include "compile/shape_rules.h"

#include <unordered_map>

namespace switchyard::compile {
namespace {

using Results = std::vector<Sizes>;
using Layouts = std::vector<Layout>;

// An operator's arguments, by their names in its schema.
class Call {
 public:
  Call(const Node& node, ShapeEnv& env) : node_(node), env_(env) {}

  const Node& node() const { return node_; }
  bool has(std::string_view name) const { return find_argument(node_, name) != nullptr; }
  const Layout& layout(std::string_view name) const {
    return std::get<View>(at(name).content).layout;
  }
  Sizes sizes(std::string_view name) const { return layout(name).sizes; }
  const c10::IValue& constant(std::string_view name) const {
    return std::get<c10::IValue>(at(name).content);
  }
  bool flag(std::string_view name) const { return has(name) && constant(name).toBool(); }
  Expr size(std::string_view name) const { return size_of(at(name)); }

  const std::vector<Argument>& items(std::string_view name) const {
    return std::get<Argument::List>(at(name).content).items;
  }

  Sizes size_list(std::string_view name) const {
    Sizes list;
    if (const auto* plain = std::get_if<c10::IValue>(&at(name).content)) {
      if (plain->isInt()) return {plain->toInt()};
      for (const c10::IValue& item : plain->toListRef()) list.emplace_back(item.toInt());
    } else {
      for (const Argument& item : items(name)) list.push_back(size_of(item));
    }
    return list;
  }

  size_t dim(size_t rank) const { return wrap(size("dim"), rank); }
  size_t wrap(const Expr& dim, size_t rank) const {
    return c10::maybe_wrap_dim(env_.fix(dim, "a dimension's index"), static_cast<int64_t>(rank));
  }

  bool holds(const Condition& condition) const { return env_.guard(condition); }

  Expr simplify(const Expr& size) const { return env_.simplify(size); }

  // A dynamic size never broadcasts, even while it is 1: it has to equal the other.
  void unify(const Expr& a, const Expr& b) const {
    const Expr x = env_.simplify(a);
    const Expr y = env_.simplify(b);
    if (x.as_constant() || y.as_constant()) env_.fix(x - y, "matching a static size");
    if (!holds(Condition::equal(x, y))) env_.fix(x - y, "broadcasting");
  }

 private:
  const Argument& at(std::string_view name) const {
    const Argument* argument = find_argument(node_, name);
    TORCH_INTERNAL_ASSERT(argument, node_.op.schema(), " has no argument ", name);
    return *argument;
  }

  static Expr size_of(const Argument& argument) {
    const auto* expr = std::get_if<Expr>(&argument.content);
    return expr ? *expr : std::get<c10::IValue>(argument.content).toInt();
  }

  const Node& node_;
  ShapeEnv& env_;
};

Sizes resized(Sizes sizes, size_t dim, Expr size) {
  sizes.at(dim) = std::move(size);
  return sizes;
}

Results broadcast(const Call& call) {
  Sizes out;
  for (const Argument& argument : call.node().arguments) {
    const auto* view = std::get_if<View>(&argument.content);
    if (view == nullptr) continue;
    Sizes other = view->layout.sizes;
    if (other.size() > out.size()) std::swap(other, out);
    for (size_t i = 0, o = out.size() - other.size(); i < other.size(); ++i, ++o) {
      if (out[o] == 1) out[o] = other[i];
      if (other[i] != 1) call.unify(out[o], other[i]);
    }
  }
  Results results(call.node().op.schema().returns().size(), out);
  return results;
}

// Every result has the sizes of the first argument.
Results like_first(const Call& call) {
  const Sizes& sizes = std::get<View>(call.node().arguments[0].content).layout.sizes;
  Results results(call.node().op.schema().returns().size(), sizes);
  return results;
}

Results given_size(const Call& call) { return {call.size_list("size")}; }
Results given_input_sizes(const Call& call) { return {call.size_list("input_sizes")}; }

Results reduce(const Call& call) {
  if (call.has("other")) return broadcast(call);  // max(a, b)
  const Sizes in = call.sizes("self");
  const Sizes dims = call.has("dim") ? call.size_list("dim") : Sizes();
  Sizes out;
  for (size_t d = 0; d < in.size(); ++d) {
    const auto is_d = [&](const Expr& dim) { return call.wrap(dim, in.size()) == d; };
    const bool reduced = dims.empty() || std::ranges::any_of(dims, is_d);
    if (!reduced || call.flag("keepdim")) out.push_back(reduced ? 1 : in[d]);
  }
  Results results(call.node().op.schema().returns().size(), out);
  return results;
}

Results matmul(const Call& call) {
  const Sizes a = call.sizes(call.has("mat1") ? "mat1" : "self");
  const Sizes b = call.sizes("mat2");
  call.unify(a.back(), b[b.size() - 2]);
  return {resized(a, a.size() - 1, b.back())};
}

Results index_select(const Call& call) {
  const Sizes in = call.sizes("self");
  return {resized(in, call.dim(in.size()), product(call.sizes("index")))};
}

Results topk(const Call& call) {
  const Sizes in = call.sizes("self");
  const Sizes out = resized(in, call.dim(in.size()), call.size("k"));
  return {out, out};
}

Results cat(const Call& call) {
  std::optional<Sizes> out;
  for (const Argument& part : call.items("tensors")) {
    const Sizes& sizes = std::get<View>(part.content).layout.sizes;
    const size_t dim = call.dim(sizes.size());
    out = out ? resized(*out, dim, out->at(dim) + sizes[dim]) : sizes;
  }
  return {out.value_or(Sizes())};
}

Results embedding(const Call& call) {
  Sizes out = call.sizes("indices");
  out.push_back(call.sizes("weight").back());
  return {out};
}

Results arange(const Call& call) {
  const Expr length = call.size("end") - (call.has("start") ? call.size("start") : 0);
  const Expr step = call.has("step") ? call.size("step") : 1;
  return {{floordiv(length + step - 1, step)}};
}

Results nll_loss(const Call& call) {
  const bool per_row = call.size("reduction") == at::Reduction::None;
  return {per_row ? call.sizes("target") : Sizes(), Sizes()};
}

Results cpu_attention(const Call& call) {
  const Sizes q = call.sizes("query");
  return {q, {q[0], q[1], q[2]}};
}

// Operators tagged as pointwise need no entry.
const std::unordered_map<std::string_view, Results (*)(const Call&)> kRules = {
    {"_log_softmax", like_first},
    {"_log_softmax_backward_data", like_first},
    {"_scaled_dot_product_flash_attention_for_cpu", cpu_attention},
    {"_scaled_dot_product_flash_attention_for_cpu_backward",
     [](const Call& c) -> Results { return {c.sizes("query"), c.sizes("key"), c.sizes("value")}; }},
    {"_softmax", like_first},
    {"_softmax_backward_data", like_first},
    {"_to_copy", like_first},
    {"addmm", matmul},
    {"all", reduce},
    {"amax", reduce},
    {"amin", reduce},
    {"any", reduce},
    {"arange", arange},
    {"argmax", reduce},
    {"argmin", reduce},
    {"as_strided_scatter", like_first},
    {"bernoulli", like_first},
    {"bmm", matmul},
    {"cat", cat},
    {"cumsum", like_first},
    {"embedding", embedding},
    {"embedding_dense_backward",
     [](const Call& c) -> Results {
       return {{c.size("num_weights"), c.sizes("grad_output").back()}};
     }},
    {"empty", given_size},
    {"empty_like", like_first},
    {"empty_strided", given_size},
    {"flip", like_first},
    {"full", given_size},
    {"full_like", like_first},
    {"gather", [](const Call& c) -> Results { return {c.sizes("index")}; }},
    {"index_add", like_first},
    {"index_select", index_select},
    {"logsumexp", reduce},
    {"max", reduce},
    {"mean", reduce},
    {"min", reduce},
    {"mm", matmul},
    {"new_empty", given_size},
    {"new_empty_strided", given_size},
    {"new_full", given_size},
    {"new_ones", given_size},
    {"new_zeros", given_size},
    {"nll_loss_backward", [](const Call& c) -> Results { return {c.sizes("self")}; }},
    {"nll_loss_forward", nll_loss},
    {"ones", given_size},
    {"ones_like", like_first},
    {"rand_like", like_first},
    {"randn_like", like_first},
    {"rsub", broadcast},
    {"scalar_tensor", [](const Call&) -> Results { return {Sizes()}; }},
    {"scatter", like_first},
    {"scatter_add", like_first},
    {"select_backward", given_input_sizes},
    {"silu_backward", broadcast},
    {"slice_backward", given_input_sizes},
    {"sort", like_first},
    {"sum", reduce},
    {"topk", topk},
    {"zeros", given_size},
    {"zeros_like", like_first},
};

Layout narrow(Layout layout, size_t dim, const Expr& start, Expr length) {
  layout.offset = layout.offset + start * layout.strides[dim];
  layout.sizes[dim] = std::move(length);
  return layout;
}

Layouts slice(const Call& call) {
  const Layout& in = call.layout("self");
  const size_t dim = call.dim(in.sizes.size());
  const Expr& size = in.sizes[dim];
  const auto bound = [&](std::string_view name, const Expr& otherwise) {
    if (!call.has(name) || call.size(name) == INT64_MAX) return otherwise;
    const Expr index = call.size(name);
    return call.holds(Condition::less(index, 0)) ? max(index + size, 0) : min(index, size);
  };
  const Expr start = bound("start", 0);
  const Expr step = call.size("step");
  Layout out =
      narrow(in, dim, start, floordiv(max(bound("end", size) - start, 0) + step - 1, step));
  out.strides[dim] = out.strides[dim] * step;
  return {out};
}

Layouts split(const Call& call) {
  const Layout& in = call.layout("self");
  const size_t dim = call.dim(in.sizes.size());
  const Expr step = call.size("split_size");
  Layouts parts;
  Expr start = 0;
  do {
    parts.push_back(narrow(in, dim, start, min(step, in.sizes[dim] - start)));
    start = start + step;
  } while (call.holds(Condition::less(start, in.sizes[dim])));
  return parts;
}

Layouts split_with_sizes(const Call& call) {
  const Layout& in = call.layout("self");
  const size_t dim = call.dim(in.sizes.size());
  Layouts parts;
  Expr start = 0;
  for (const Expr& length : call.size_list("split_sizes")) {
    parts.push_back(narrow(in, dim, std::exchange(start, start + length), length));
  }
  call.unify(start, in.sizes[dim]);
  return parts;
}

Layouts permute(const Call& call) {
  const Layout& in = call.layout("self");
  Layout out{{}, {}, in.offset};
  for (const Expr& index : call.size_list("dims")) {
    const size_t dim = call.wrap(index, in.sizes.size());
    out.sizes.push_back(in.sizes[dim]);
    out.strides.push_back(in.strides[dim]);
  }
  return {out};
}

Layouts expand(const Call& call) {
  const Layout& in = call.layout("self");
  Layout out{call.size_list("size"), {}, in.offset};
  out.strides.resize(out.sizes.size());
  for (size_t d = 0, o = out.sizes.size() - in.sizes.size(); d < in.sizes.size(); ++d, ++o) {
    if (out.sizes[o] == -1) out.sizes[o] = in.sizes[d];
    if (in.sizes[d] == 1 && out.sizes[o] != 1) continue;
    call.unify(out.sizes[o], in.sizes[d]);
    out.strides[o] = in.strides[d];
  }
  return {out};
}

// Each run of dimensions that lie one inside the other is cut up anew. None if that cannot be done
// for every size.
Layouts view(const Call& call) {
  const Layout& in = call.layout("self");
  Layout out{call.size_list("size"), {}, in.offset};
  if (const auto open = std::ranges::find(out.sizes, Expr(-1)); open != out.sizes.end()) {
    *open = floordiv(product(in.sizes), product(out.sizes) * -1);
  }
  call.unify(product(in.sizes), product(out.sizes));
  out.strides.resize(out.sizes.size(), 1);
  auto d = std::ssize(in.sizes) - 1;
  Expr run = 1;
  Expr covered = 1;
  Expr stride = 1;
  for (auto o = std::ssize(out.sizes) - 1; o >= 0; --o) {
    while (d >= 0 && in.sizes[d] == 1) --d;
    if (d >= 0 && out.sizes[o] != 1 && call.simplify(run - covered) == 0) {
      stride = in.strides[d];
      run = covered = 1;
      for (; d >= 0 && (in.sizes[d] == 1 || in.strides[d] == stride * run); --d) {
        run = run * in.sizes[d];
      }
    }
    out.strides[o] = stride * covered;
    covered = covered * out.sizes[o];
  }
  return d < 0 ? Layouts{out} : Layouts();
}

// The other views have Meta kernels that stay symbolic.
const std::unordered_map<std::string_view, Layouts (*)(const Call&)> kViewRules = {
    {"_unsafe_view", view}, {"expand", expand}, {"permute", permute},
    {"slice", slice},       {"split", split},   {"split_with_sizes", split_with_sizes},
    {"view", view},
};

}  // namespace

std::string_view aten_name(const c10::OperatorHandle& op) {
  std::string_view name = op.schema().name();
  if (!name.starts_with("aten::")) return {};
  name.remove_prefix(6);
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

const Argument* find_argument(const Node& node, std::string_view name) {
  const auto index = node.op.schema().argumentIndexWithName(name);
  if (!index) return nullptr;
  const Argument& argument = node.arguments[*index];
  const auto* constant = std::get_if<c10::IValue>(&argument.content);
  const bool absent =
      constant && (constant->isNone() || (constant->isTensor() && !constant->toTensor().defined()));
  return absent ? nullptr : &argument;
}

std::optional<std::vector<Sizes>> result_sizes(const Node& node, ShapeEnv& env) {
  const auto rule = kRules.find(aten_name(node.op));
  if (rule != kRules.end()) return rule->second({node, env});
  if (node.op.hasTag(at::Tag::pointwise)) return broadcast({node, env});
  return std::nullopt;
}

void guard_operands_fit_target(const Node& node, ShapeEnv& env) {
  const Call call(node, env);
  const Sizes target = call.sizes("self");
  for (const Argument& argument : node.arguments) {
    const auto* view = std::get_if<View>(&argument.content);
    if (view == nullptr) continue;
    const Sizes& sizes = view->layout.sizes;
    for (size_t back = 1; back <= std::min(sizes.size(), target.size()); ++back) {
      const Expr& size = sizes[sizes.size() - back];
      if (size != 1) call.unify(size, target[target.size() - back]);
    }
  }
}

std::optional<std::vector<Layout>> view_layouts(const Node& node, ShapeEnv& env) {
  const auto rule = kViewRules.find(aten_name(node.op));
  if (rule == kViewRules.end() || node.op.schema().overload_name() == "dtype") return std::nullopt;
  Layouts layouts = rule->second({node, env});
  return layouts.empty() ? std::nullopt : std::optional(std::move(layouts));
}

}  // namespace switchyard::compile
