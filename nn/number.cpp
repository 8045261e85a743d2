#include "nn/number.h"

#include <cmath>

namespace switchyard::nn {

Number<int64_t> detail::divide(const Number<int64_t>& a, const Number<int64_t>& b) {
  TORCH_CHECK(b != 0, "an attribute was divided by zero");
  return Number<int64_t>(a.sym() / b.sym());
}

Number<double> detail::divide(const Number<double>& a, const Number<double>& b) {
  return Number<double>(a.sym() / b.sym());
}

Number<double> detail::power(const Number<double>& base, const Number<double>& exponent) {
  if (!base.isSymbolic() && !exponent.isSymbolic()) {
    return Number<double>(std::pow(base.toDouble(), exponent.toDouble()));
  }
  const c10::SymNode any = (base.isSymbolic() ? base : exponent).sym().toSymNodeImpl();
  return Number<double>(
      c10::SymFloat(base.sym().wrap_node(any)->pow(exponent.sym().wrap_node(any))));
}

}  // namespace switchyard::nn
