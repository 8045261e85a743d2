// The value of a module's integer or real attribute. In eager code it is a plain number; while a
// region traces, a dynamic attribute's is a symbol. It stays one through the arithmetic below, and
// wherever LibTorch takes a Scalar or a SymInt. Converting it to a C++ number makes the attribute
// static again.
#pragma once

#include <c10/core/Scalar.h>

#include <concepts>
#include <type_traits>

namespace switchyard::nn {

template <typename T>
class Number : public c10::Scalar {
 public:
  using Symbolic = std::conditional_t<std::is_same_v<T, double>, c10::SymFloat, c10::SymInt>;

  explicit Number(const c10::Scalar& value) : Scalar(as_symbolic(value)) {}

  Symbolic sym() const { return as_symbolic(*this); }
  // NOLINTBEGIN(google-explicit-constructor): it stands in for a plain number.
  operator T() const { return this->template to<T>(); }
  operator Symbolic() const { return sym(); }
  // NOLINTEND(google-explicit-constructor)

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): Scalar's refuses symbols.
  Number operator-() const { return Number(sym() * Symbolic(T{-1})); }

 private:
  static Symbolic as_symbolic(const c10::Scalar& value) {
    if constexpr (std::is_same_v<T, double>) {
      return value.isSymInt() ? c10::SymFloat(value.toSymInt()) : value.toSymFloat();
    } else {
      return value.toSymInt();
    }
  }
};

template <typename T>
concept IsNumber = std::same_as<T, Number<int64_t>> || std::same_as<T, Number<double>>;

// Two operands, of which at least one is a Number and the other may be plain.
template <typename A, typename B>
concept Numbers = (IsNumber<A> && (IsNumber<B> || std::is_arithmetic_v<B>)) ||
                  (std::is_arithmetic_v<A> && IsNumber<B>);

template <typename T>
concept IsReal = std::floating_point<T> || std::same_as<T, Number<double>>;

template <typename A, typename B>
using CommonNumber = Number<std::conditional_t<IsReal<A> || IsReal<B>, double, int64_t>>;

#define SWITCHYARD_NUMBER_OPERATOR(op, Result)                                   \
  template <typename A, typename B>                                              \
    requires Numbers<A, B>                                                       \
  auto operator op(const A& a, const B& b) {                                     \
    using Common = CommonNumber<A, B>;                                           \
    return Result(Common(c10::Scalar(a)).sym() op Common(c10::Scalar(b)).sym()); \
  }
SWITCHYARD_NUMBER_OPERATOR(+, Common)
SWITCHYARD_NUMBER_OPERATOR(-, Common)
SWITCHYARD_NUMBER_OPERATOR(*, Common)
SWITCHYARD_NUMBER_OPERATOR(==, bool)
SWITCHYARD_NUMBER_OPERATOR(!=, bool)
SWITCHYARD_NUMBER_OPERATOR(<, bool)
SWITCHYARD_NUMBER_OPERATOR(<=, bool)
SWITCHYARD_NUMBER_OPERATOR(>, bool)
SWITCHYARD_NUMBER_OPERATOR(>=, bool)
#undef SWITCHYARD_NUMBER_OPERATOR

namespace detail {
Number<int64_t> divide(const Number<int64_t>& a, const Number<int64_t>& b);
Number<double> divide(const Number<double>& a, const Number<double>& b);
Number<double> power(const Number<double>& base, const Number<double>& exponent);
}  // namespace detail

template <typename A, typename B>
  requires Numbers<A, B>
auto operator/(const A& a, const B& b) {
  return detail::divide(CommonNumber<A, B>(c10::Scalar(a)), CommonNumber<A, B>(c10::Scalar(b)));
}

template <typename A, typename B>
  requires Numbers<A, B> && (!IsReal<A> && !IsReal<B>)
auto operator%(const A& a, const B& b) {
  return a - a / b * b;
}

template <typename A, typename B>
  requires Numbers<A, B>
Number<double> pow(const A& base, const B& exponent) {
  return detail::power(Number<double>(c10::Scalar(base)), Number<double>(c10::Scalar(exponent)));
}

template <typename T>
Number<double> sqrt(const Number<T>& x) {
  return pow(x, 0.5);
}

}  // namespace switchyard::nn
