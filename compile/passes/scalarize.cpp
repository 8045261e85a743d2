#include "compile/passes/scalarize.h"

#include <fmt/format.h>

#include <cmath>

#include "compile/ir/op_traits.h"
#include "kernels/gpu/gpu.h"

namespace switchyard::compile {
namespace {

// In which type an operator computes, which decides the operands that its formula is right for.
enum class Typing : uint8_t {
  kArithmetic,  // In the result's type, which is floating.
  kMove,        // Converts to the result's type, whatever that is.
  kComparison,  // In the operands' common type.
  kLogic,       // On booleans.
};

// `{name}` stands for the argument of that name. A formula applies to a call that gives exactly
// the arguments it mentions, so overloads and optional arguments sort themselves out. It serves
// the in-place form too.
struct Formula {
  std::string_view op;
  std::string_view code;
  Typing typing = Typing::kArithmetic;
  Reduction reduction = Reduction::kNone;
};

using enum Typing;

constexpr Formula kFormulas[] = {
    {"add", "{self} + {alpha} * {other}"},
    {"sub", "{self} - {alpha} * {other}"},
    {"rsub", "{other} - {alpha} * {self}"},
    {"mul", "{self} * {other}"},
    {"div", "{self} / {other}"},
    {"addcmul", "{self} + {value} * {tensor1} * {tensor2}"},
    {"addcdiv", "{self} + {value} * {tensor1} / {tensor2}"},
    {"neg", "-{self}"},
    {"reciprocal", "1 / {self}"},
    {"abs", "abs({self})"},
    {"sign", "sign({self})"},
    {"sgn", "sign({self})"},
    {"round", "rint({self})"},
    {"floor", "floor({self})"},
    {"ceil", "ceil({self})"},
    {"sqrt", "sqrt({self})"},
    {"rsqrt", "1 / sqrt({self})"},
    {"exp", "exp({self})"},
    {"log", "log({self})"},
    {"tanh", "tanh({self})"},
    {"erf", "erf({self})"},
    {"sigmoid", "1 / (1 + exp(-{self}))"},
    {"sigmoid_backward", "{grad_output} * (1 - {output}) * {output}"},
    {"tanh_backward", "{grad_output} * (1 - {output} * {output})"},
    {"silu", "{self} / (1 + exp(-{self}))"},
    {"silu_backward", "silu_backward({grad_output}, {self})"},
    {"relu", "unless({self} < 0, {self})"},
    {"threshold_backward", "unless({self} <= {threshold}, {grad_output})"},
    {"leaky_relu", "select({self} > 0, {self}, {self} * {negative_slope})"},
    {"maximum", "max({self}, {other})"},
    {"minimum", "min({self}, {other})"},
    {"clamp", "min(max({self}, {min}), {max})"},
    {"clamp", "max({self}, {min})"},
    {"clamp", "min({self}, {max})"},
    {"clamp_min", "max({self}, {min})"},
    {"clamp_max", "min({self}, {max})"},

    {"sum", "{self}", kArithmetic, Reduction::kSum},
    {"mean", "{self}", kArithmetic, Reduction::kMean},
    {"amax", "{self}", kArithmetic, Reduction::kMax},
    {"amin", "{self}", kArithmetic, Reduction::kMin},

    {"clone", "{self}", kMove},
    {"_to_copy", "{self}", kMove},
    {"flip", "{self}", kMove},
    {"copy", "{src}", kMove},
    {"where", "select({condition}, {self}, {other})", kMove},
    {"masked_fill", "select({mask}, {value}, {self})", kMove},
    {"fill", "{value}", kMove},
    {"scalar_tensor", "{s}", kMove},
    {"full", "{fill_value}", kMove},
    {"full_like", "{fill_value}", kMove},
    {"new_full", "{fill_value}", kMove},
    {"zero", "0", kMove},
    {"zeros", "0", kMove},
    {"zeros_like", "0", kMove},
    {"new_zeros", "0", kMove},
    {"ones", "1", kMove},
    {"ones_like", "1", kMove},
    {"new_ones", "1", kMove},

    {"eq", "{self} == {other}", kComparison},
    {"ne", "{self} != {other}", kComparison},
    {"lt", "{self} < {other}", kComparison},
    {"le", "{self} <= {other}", kComparison},
    {"gt", "{self} > {other}", kComparison},
    {"ge", "{self} >= {other}", kComparison},

    {"logical_and", "{self} & {other}", kLogic},
    {"bitwise_and", "{self} & {other}", kLogic},
    {"logical_or", "{self} | {other}", kLogic},
    {"bitwise_or", "{self} | {other}", kLogic},
    {"logical_not", "!{self}", kLogic},
    {"bitwise_not", "!{self}", kLogic},
};

// Arguments that only describe the result, or where a formula leaves it out, its template.
constexpr std::string_view kDescriptive[] = {"self",       "size",          "dtype",  "layout",
                                             "device",     "memory_format", "dim",    "dims",
                                             "pin_memory", "non_blocking",  "keepdim"};

bool mentions(const Formula& formula, std::string_view name) {
  return formula.code.find(fmt::format("{{{}}}", name)) != std::string_view::npos;
}

const Formula* find_formula(const Node& node) {
  const auto fits = [&](const Formula& formula) {
    return formula.op == aten_name(node.op) &&
           std::ranges::all_of(node.op.schema().arguments(), [&](const c10::Argument& formal) {
             const bool given = find_argument(node, formal.name()) != nullptr;
             if (mentions(formula, formal.name())) return given;
             return !given || std::ranges::count(kDescriptive, formal.name()) > 0;
           });
  };
  const auto* found = std::ranges::find_if(kFormulas, fits);
  return found == std::end(kFormulas) ? nullptr : found;
}

bool is_narrow(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

class Scalarizer {
 public:
  Scalarizer(const Graph& graph, const std::vector<int>& producers, const Node& node,
             const Formula& formula)
      : graph_(graph),
        producers_(producers),
        node_(node),
        formula_(formula),
        result_(graph.values[node.outputs[0]]) {}

  std::optional<Scalarized> run() {
    out_.reduction = formula_.reduction;
    out_.shape = out_.reduction == Reduction::kNone ? result_.layout.sizes : self().layout.sizes;
    if (!choose_type() || !is_supported_loop()) return std::nullopt;
    out_.code = formula_.code;
    for (const c10::Argument& formal : node_.op.schema().arguments()) {
      const std::string& name = formal.name();
      if (!mentions(formula_, name)) continue;
      const bool is_mask = name == "condition" || name == "mask";
      const auto code = operand(*find_argument(node_, name), is_mask ? at::kBool : type_);
      if (!code) return std::nullopt;
      replace_all(out_.code, "{" + name + "}", *code);
    }
    if (out_.code.find('{') != std::string::npos) return std::nullopt;
    if (out_.reduction == Reduction::kNone) out_.code = rounded_to(result_.dtype, out_.code);
    if (formula_.op == "flip") reverse_dims();
    return out_;
  }

 private:
  const View& self() const { return std::get<View>(node_.arguments[0].content); }

  at::DimVector dims(std::string_view name) const {
    const Argument* given = find_argument(node_, name);
    at::DimVector list;
    if (given == nullptr) return list;
    for (const int64_t dim : std::get<c10::IValue>(given->content).toIntVector()) {
      list.push_back(c10::maybe_wrap_dim(dim, std::ssize(out_.shape)));
    }
    return list;
  }

  bool choose_type() {
    type_ = result_.dtype;
    if (!result_.device.is_cpu() && kernels::find_gpu(result_.device) == nullptr) return false;
    if (register_type(type_).empty()) return false;
    if (formula_.typing == kArithmetic) return at::isFloatingType(type_);
    if (formula_.typing == kMove) return true;
    if (type_ != at::kBool || !std::holds_alternative<View>(node_.arguments[0].content))
      return false;
    type_ = graph_.values[self().value].dtype;
    if (formula_.typing == kLogic) return type_ == at::kBool;
    return type_ == at::kFloat || type_ == at::kDouble || type_ == at::kLong;
  }

  bool is_supported_loop() const {
    if (product(out_.shape) == 0) return false;
    const bool per_row = out_.shape.empty() || out_.shape.back() == 1;
    if (out_.reduction == Reduction::kNone) return true;
    const bool needs_elements =
        out_.reduction == Reduction::kMax || out_.reduction == Reduction::kMin;
    if (per_row || (needs_elements && out_.shape.back().range().low < 1)) return false;
    return dims("dim") == at::DimVector{std::ssize(out_.shape) - 1};
  }

  // Whether converting to the computing type first gives what eager code would.
  bool converts(at::ScalarType from) const {
    if (register_type(from).empty()) return false;
    if (from == type_ || formula_.typing == kMove) return true;
    if (formula_.typing != kArithmetic) return false;
    return from == at::kBool || (!is_narrow(type_) && at::promote_types(from, type_) == type_);
  }

  std::optional<std::string> literal(const c10::IValue& value) const {
    const at::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
    if (number.isIntegral(/*includeBool=*/true)) return fmt::format("i64({}ULL)", number.toLong());
    if (!number.isFloatingPoint() || !at::isFloatingType(type_)) return std::nullopt;
    const double real = number.toDouble();
    if (std::isnan(real)) return "not_a_number()";
    if (std::isinf(real)) return real < 0 ? "-infinity()" : "infinity()";
    return fmt::format("{:a}", real);
  }

  std::optional<std::string> element(const View& view) {
    const Value& value = graph_.values[view.value];
    if (value.device != result_.device || !converts(value.dtype)) return std::nullopt;
    // A tensor that holds one number throughout need not exist.
    if (const int producer = producers_[view.value]; producer >= 0) {
      const auto& source = graph_.nodes[producer].scalarized;
      const OutputSet& serves = graph_.nodes[producer].serves;
      if (source && source->operands.empty() && source->reduction == Reduction::kNone &&
          (serves.empty() || serves == node_.serves || source->code == "0")) {
        return fmt::format("{}({})", register_type(value.dtype), source->code);
      }
    }
    const auto& [sizes, strides, offset] = view.layout;
    if (sizes.size() > out_.shape.size()) return std::nullopt;
    Layout broadcast{out_.shape, Sizes(out_.shape.size()), offset};
    for (size_t d = 0, o = out_.shape.size() - sizes.size(); d < sizes.size(); ++d, ++o) {
      if (sizes[d] != 1) broadcast.strides[o] = strides[d];
    }
    out_.operands.push_back({view.value, std::move(broadcast)});
    return fmt::format("${}$", out_.operands.size() - 1);
  }

  std::optional<std::string> operand(const Argument& argument, at::ScalarType as) {
    std::optional<std::string> code;
    if (const auto* view = std::get_if<View>(&argument.content)) code = element(*view);
    if (const auto* size = std::get_if<Expr>(&argument.content)) code = size->str();
    const auto* real = std::get_if<Real>(&argument.content);
    if (real != nullptr && at::isFloatingType(type_)) code = real->str();
    if (const auto* constant = std::get_if<c10::IValue>(&argument.content))
      code = literal(*constant);
    if (!code) return std::nullopt;
    // Sums round the numbers that they are given to 16 bits first; products do not.
    if (mentions(formula_, "alpha") && !std::holds_alternative<View>(argument.content))
      code = rounded_to(as, *code);
    return fmt::format("{}({})", register_type(as), *code);
  }

  void reverse_dims() {
    if (out_.shape.empty()) return;
    const at::DimVector given = dims("dims");
    const std::vector<size_t> flipped(given.begin(), given.end());
    for (View& view : out_.operands) view.layout = reversed(view.layout, flipped);
  }

  const Graph& graph_;
  const std::vector<int>& producers_;
  const Node& node_;
  const Formula& formula_;
  const Value& result_;
  at::ScalarType type_ = at::kFloat;
  Scalarized out_;
};

}  // namespace

bool has_formula(const Node& node) { return find_formula(node) != nullptr; }

void replace_all(std::string& code, const std::string& placeholder, const std::string& text) {
  for (size_t at = 0; (at = code.find(placeholder, at)) != std::string::npos; at += text.size()) {
    code.replace(at, placeholder.size(), text);
  }
}

std::string_view register_type(at::ScalarType dtype) {
  if (dtype == at::kFloat || is_narrow(dtype)) return "float";
  if (dtype == at::kDouble) return "double";
  if (dtype == at::kLong) return "i64";
  return dtype == at::kBool ? "bool" : "";
}

std::string rounded_to(at::ScalarType dtype, const std::string& code) {
  return is_narrow(dtype) ? fmt::format("round_to<{}>({})", c10::toString(dtype), code) : code;
}

void scalarize(Graph& graph) {
  const std::vector<int> producers = graph.producers();
  for (Node& node : graph.nodes) {
    const Formula* formula = node.outputs.size() == 1 ? find_formula(node) : nullptr;
    if (formula != nullptr) node.scalarized = Scalarizer(graph, producers, node, *formula).run();
  }
}

}  // namespace switchyard::compile
