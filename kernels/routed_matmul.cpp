#include "kernels/routed_matmul.h"

#include <torch/library.h>

#include "kernels/cost.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/cpu/threads.h"
#include "kernels/matmul.h"
#include "kernels/matmul_parts.h"
#include "kernels/permute.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

using X = const Tensor&;
using Rows = const std::optional<Tensor>&;

bool is_cpu_matrix(X x) { return suits_simd(x) && x.dim() == 2; }

// A matrix, perhaps seen through an index.
class Gathered {
 public:
  Gathered(X x, Rows index)
      : count(index.value_or(x).size(0)),
        matrix(matrix_of(x)),
        rows_(index ? checked_rows(*index, x.size(0)) : std::vector<int64_t>()) {
    if (index) matrix.rows = rows_.data();
  }
  Gathered(const Gathered&) = delete;
  Gathered& operator=(const Gathered&) = delete;

  int64_t count;
  simd::Matrix matrix;

 private:
  std::vector<int64_t> rows_;
};

Tensor routed_mm_kernel(X x, X rows, X w, X offsets) {
  if (!is_cpu_matrix(x)) return grouped_mm(gather_rows(x, rows), w, offsets);
  check_grouped_mm(x, w, offsets);
  Tensor y = at::empty({rows.size(0), w.size(2)}, x.options());
  multiply_groups(y, Gathered(x, rows).matrix, w, offsets);
  return y;
}

void routed_outer_into(X out, bool adds, X a, Rows a_rows, X b, Rows b_rows, X offsets) {
  if (!suits_simd_result(out, {offsets.size(0), a.size(1), b.size(1)}) || !is_cpu_matrix(a) ||
      !is_cpu_matrix(b)) {
    const auto plain = [](X x, Rows rows) { return rows ? gather_rows(x, *rows) : x; };
    return put_into(out, adds, grouped_outer(plain(a, a_rows), plain(b, b_rows), offsets));
  }
  const Gathered left(a, a_rows);
  const Gathered right(b, b_rows);
  TORCH_CHECK(left.count == right.count, "routed_outer cannot pair ", left.count, " rows with ",
              right.count);
  multiply_outers(out, adds, left.matrix, right.matrix, left.count, offsets);
}

Tensor routed_outer_kernel(X a, Rows a_rows, X b, Rows b_rows, X offsets) {
  Tensor out = at::empty({offsets.size(0), a.size(1), b.size(1)}, a.options());
  routed_outer_into(out, false, a, a_rows, b, b_rows, offsets);
  return out;
}

// Experts add to the same tokens. So a thread takes some columns of them all, in a fixed order. `y`
// is float32, and goes on to `rounded` if that is bfloat16.
void combine_columns(X y, X rounded, int64_t first, int64_t count, at::TensorList x,
                     at::TensorList w, const std::vector<int64_t>& bounds,
                     const std::vector<int64_t>& rows) {
  const simd::ResultMatrix columns = result_matrix(y).from(0, first);
  simd::ResultMatrix sums = columns;
  for (int64_t t = 0; t < y.size(0); ++t) std::fill_n(columns.at<float>(t, 0), count, 0.0F);
  sums.rows = rows.data();
  std::vector<simd::Product> products;
  for (int64_t e = 0; e + 1 < std::ssize(bounds); ++e) {
    for (size_t i = 0; i < x.size() && bounds[e + 1] > bounds[e]; ++i) {
      products.push_back({matrix_of(x[i]).from(bounds[e], 0), matrix_of(w[i], e).from(0, first),
                          sums.from(bounds[e], 0), bounds[e + 1] - bounds[e], count, x[i].size(1),
                          true});
    }
  }
  for (size_t i = 0; i < products.size(); ++i)
    simd::multiply(products[i], i + 1 < products.size() ? &products[i + 1] : nullptr);
  const simd::ResultMatrix result = result_matrix(rounded);
  for (int64_t t = 0; result.is_bfloat16() && t < y.size(0); ++t)
    simd::round_into(result.at<simd::BFloat16>(t, first), columns.at<float>(t, 0), count);
}

Tensor combined_mm_kernel(at::TensorList x, at::TensorList w, X offsets, X rows,
                          c10::SymInt count) {
  constexpr int64_t kColumnUnit = 32;
  TORCH_CHECK(!x.empty() && x.size() == w.size(), "combined_mm needs a weight for each input");
  for (size_t i = 0; i < x.size(); ++i) {
    check_grouped_mm(x[i], w[i], offsets);
    TORCH_CHECK(x[i].size(0) == rows.size(0) && w[i].size(2) == w[0].size(2),
                "combined_mm cannot add ", x[i].sizes(), " times ", w[i].sizes(), " to ",
                rows.size(0), " rows of ", w[0].size(2));
  }
  const int64_t width = w[0].size(2);
  const int64_t units = (width + kColumnUnit - 1) / kColumnUnit;
  const int64_t threads = at::get_num_threads();
  const int64_t each = std::max<int64_t>((units + threads - 1) / threads, 1);
  // Unless the columns keep nearly all threads busy, sharing out the rows is worth their copy.
  if (!std::ranges::all_of(x, is_cpu_matrix) || 8 * units < 7 * each * threads) {
    Tensor y = grouped_mm(x[0], w[0], offsets);
    for (size_t i = 1; i < x.size(); ++i) y.add_(grouped_mm(x[i], w[i], offsets));
    return sum_rows(y, rows, std::move(count));
  }
  Tensor y = at::empty({count.expect_int(), width}, x[0].options());
  const Tensor sums = is_cpu_float32(y) ? y : at::empty_like(y, at::kFloat);
  const std::vector<int64_t> bounds = group_bounds(offsets, rows.size(0));
  const std::vector<int64_t> tokens = checked_rows(rows, y.size(0));
  share_out((units + each - 1) / each, [&](int64_t part, int64_t) {
    const int64_t first = part * each * kColumnUnit;
    combine_columns(sums, y, first, std::min(each * kColumnUnit, width - first), x, w, bounds,
                    tokens);
  });
  return y;
}

}  // namespace

// They enter graphs after tracing, and so need no Meta kernels.
TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  const auto anywhere = [](auto kernel) {
    return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel);
  };
  library.def("routed_mm(Tensor x, Tensor rows, Tensor w, Tensor offsets) -> Tensor", {kPure});
  declare_cost("switchyard::routed_mm", Cost::kMatmul);
  library.impl("routed_mm", anywhere(routed_mm_kernel));

  library.def(
      "routed_outer(Tensor a, Tensor? a_rows, Tensor b, Tensor? b_rows, Tensor offsets) -> Tensor",
      {kPure});
  library.impl("routed_outer", anywhere(routed_outer_kernel));
  library.def(
      "routed_outer.into(Tensor(a!) out, bool adds, Tensor a, Tensor? a_rows, Tensor b, "
      "Tensor? b_rows, Tensor offsets) -> ()");
  library.impl("routed_outer.into", anywhere(routed_outer_into));

  library.def(
      "combined_mm(Tensor[] x, Tensor[] w, Tensor offsets, Tensor rows, SymInt count) -> Tensor",
      {kPure});
  declare_cost("switchyard::combined_mm", Cost::kMatmul);
  library.impl("combined_mm", anywhere(combined_mm_kernel));
}

Tensor routed_mm(X x_UK, X rows_R, X w_EKN, X offsets_E) {
  static const auto op = find_operator<decltype(routed_mm)>("switchyard::routed_mm");
  return op.call(x_UK, rows_R, w_EKN, offsets_E);
}

Tensor routed_outer(X a, Rows a_rows_R, X b, Rows b_rows_R, X offsets_E) {
  static const auto op = find_operator<decltype(routed_outer)>("switchyard::routed_outer");
  return op.call(a, a_rows_R, b, b_rows_R, offsets_E);
}

Tensor combined_mm(at::TensorList x_RK, at::TensorList w_EKN, X offsets_E, X rows_R,
                   c10::SymInt count) {
  static const auto op = find_operator<decltype(combined_mm)>("switchyard::combined_mm");
  return op.call(x_RK, w_EKN, offsets_E, rows_R, std::move(count));
}

c10::OperatorHandle find_routed_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

}  // namespace switchyard::kernels
