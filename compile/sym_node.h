// Our expressions as LibTorch's SymInt, so that its own formulas compute with them.
#pragma once

#include <c10/core/SymInt.h>

#include <memory>

#include "compile/symbolic.h"

namespace switchyard::compile {

c10::SymInt to_sym_int(const Expr& expr, const std::shared_ptr<ShapeEnv>& env);
Expr to_expr(const c10::SymInt& size);

}  // namespace switchyard::compile
