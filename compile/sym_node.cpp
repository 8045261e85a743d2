#include "compile/sym_node.h"

#include <c10/core/SymNodeImpl.h>

namespace switchyard::compile {
namespace {

using c10::SymNode;
using Env = std::shared_ptr<ShapeEnv>;
using Nodes = c10::ArrayRef<SymNode>;

// LibTorch takes short cuts for sizes 0 and 1 whenever it can find a size out, and each would
// become a guard. So these nodes claim to have no hint, and answer "unless you know" questions
// without looking at it.
class BoolNode final : public c10::SymNodeImpl {
 public:
  BoolNode(Condition condition, Env env) : condition_(std::move(condition)), env_(std::move(env)) {}

  bool is_int() override { return false; }
  bool is_bool() override { return true; }
  bool is_float() override { return false; }
  bool has_hint() override { return false; }
  std::string str() override { return condition_.str(); }
  std::optional<bool> constant_bool() override { return condition_.known(); }

  SymNode clone() override { return make(condition_); }
  SymNode wrap_bool(bool value) override { return make(Condition(value)); }
  SymNode sym_not() override { return make(!condition_); }
  SymNode sym_and(const SymNode& other) override { return make(condition_ & of(other)); }
  SymNode sym_or(const SymNode& other) override { return make(condition_ | of(other)); }

  bool guard_bool(const char*, int64_t) override { return env_->guard(condition_); }
  bool bool_() override { return env_->guard(condition_); }
  bool guard_or_false(const char*, int64_t) override { return condition_.known().value_or(false); }
  bool guard_or_true(const char*, int64_t) override { return condition_.known().value_or(true); }
  bool statically_known_true(const char*, int64_t) override { return condition_.known() == true; }

 private:
  SymNode make(Condition condition) const {
    return c10::make_intrusive<BoolNode>(std::move(condition), env_);
  }
  static const Condition& of(const SymNode& node) {
    return dynamic_cast<BoolNode&>(*node).condition_;
  }

  Condition condition_;
  Env env_;
};

class IntNode final : public c10::SymNodeImpl {
 public:
  IntNode(Expr expr, Env env) : expr_(std::move(expr)), env_(std::move(env)) {}

  Expr get() const { return env_->simplify(expr_); }
  static Expr of(const SymNode& node) { return dynamic_cast<IntNode&>(*node).get(); }

  bool is_int() override { return true; }
  bool is_bool() override { return false; }
  bool is_float() override { return false; }
  bool has_hint() override { return false; }
  std::string str() override { return get().str(); }
  std::optional<int64_t> maybe_as_int() override { return expr_.as_constant(); }
  int64_t int_() override { return guard_int("", 0); }
  int64_t guard_int(const char*, int64_t) override {
    return env_->fix(expr_, "a conversion to a plain integer");
  }

  SymNode clone() override { return make(expr_); }
  SymNode wrap_int(int64_t value) override { return make(value); }
  SymNode wrap_bool(bool value) override { return test(Condition(value)); }
  SymNode neg() override { return make(get() * -1); }
  SymNode add(const SymNode& other) override { return make(get() + of(other)); }
  SymNode sub(const SymNode& other) override { return make(get() - of(other)); }
  SymNode mul(const SymNode& other) override { return make(get() * of(other)); }
  SymNode floordiv(const SymNode& other) override { return make(quotient(of(other))); }
  SymNode int_floordiv(const SymNode& other) override { return floordiv(other); }
  SymNode mod(const SymNode& other) override {
    return make(get() - quotient(of(other)) * of(other));
  }
  SymNode sym_min(const SymNode& other) override { return make(min(get(), of(other))); }
  SymNode sym_max(const SymNode& other) override { return make(max(get(), of(other))); }

  SymNode eq(const SymNode& other) override { return test(Condition::equal(get(), of(other))); }
  SymNode ne(const SymNode& other) override { return test(!Condition::equal(get(), of(other))); }
  SymNode lt(const SymNode& other) override { return test(Condition::less(get(), of(other))); }
  SymNode ge(const SymNode& other) override { return test(!Condition::less(get(), of(other))); }
  SymNode gt(const SymNode& other) override { return test(Condition::less(of(other), get())); }
  SymNode le(const SymNode& other) override { return test(!Condition::less(of(other), get())); }

  // "No" is always a safe answer to these: the caller then takes its general path.
  SymNode is_channels_last_contiguous_2d(Nodes, Nodes) override { return wrap_bool(false); }
  SymNode is_channels_last_contiguous_3d(Nodes, Nodes) override { return wrap_bool(false); }
  SymNode is_channels_last_strides_2d(Nodes, Nodes) override { return wrap_bool(false); }
  SymNode is_channels_last_strides_3d(Nodes, Nodes) override { return wrap_bool(false); }
  SymNode is_non_overlapping_and_dense(Nodes, Nodes) override { return wrap_bool(false); }

 private:
  SymNode make(Expr expr) const { return c10::make_intrusive<IntNode>(std::move(expr), env_); }
  SymNode test(Condition condition) const {
    return c10::make_intrusive<BoolNode>(std::move(condition), env_);
  }
  Expr quotient(const Expr& divisor) const { return compile::floordiv(get(), divisor); }

  Expr expr_;
  Env env_;
};

}  // namespace

c10::SymInt to_sym_int(const Expr& expr, const std::shared_ptr<ShapeEnv>& env) {
  if (const auto constant = expr.as_constant()) return *constant;
  return c10::SymInt(SymNode(c10::make_intrusive<IntNode>(expr, env)));
}

Expr to_expr(const c10::SymInt& size) {
  if (const auto constant = size.maybe_as_int()) return *constant;
  return IntNode::of(size.toSymNode());
}

}  // namespace switchyard::compile
