#include "kernels/joined_matmul.h"

#include <torch/library.h>

#include "kernels/cost.h"
#include "kernels/matmul.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

// at::cat as a view. Undefined unless each matrix begins where the one before it ends.
Tensor view_side_by_side(at::TensorList parts, int64_t dim) {
  const Tensor& first = parts[0];
  std::vector<int64_t> sizes = first.sizes().vec();
  int64_t& length = sizes[first.dim() + dim] = 0;
  for (const Tensor& part : parts) {
    if (!part.is_alias_of(first) || part.strides() != first.strides() ||
        part.storage_offset() != first.storage_offset() + length * first.stride(dim)) {
      return {};
    }
    length += part.size(dim);
  }
  return first.as_strided(sizes, first.strides(), first.storage_offset());
}

Tensor join_columns(const Tensor& x_MK, at::TensorList w_KN) {
  if (const Tensor all = view_side_by_side(w_KN, -1); all.defined()) return kernels::mm(x_MK, all);
  int64_t width = 0;
  for (const Tensor& w : w_KN) width += w.size(1);
  Tensor y_MN = x_MK.new_empty({x_MK.size(0), width});
  for (int64_t first = 0; const Tensor& w : w_KN) {
    mm_into(y_MN.narrow(1, first, w.size(1)), false, x_MK, w);
    first += w.size(1);
  }
  return y_MN;
}

Tensor add_products(at::TensorList x_MK, at::TensorList w_KN,
                    const std::optional<Tensor>& offsets) {
  const auto multiply = [&](const Tensor& x, const Tensor& w) {
    return offsets ? grouped_mm(x, w, *offsets) : kernels::mm(x, w);
  };
  if (const Tensor all_x = view_side_by_side(x_MK, -1); all_x.defined()) {
    const Tensor all_w = view_side_by_side(w_KN, -2);
    if (all_w.defined()) return multiply(all_x, all_w);
    // For each column of the result, a copy reads and writes the weights, and a sum passes over the
    // rows three times.
    if (offsets &&
        2 * offsets->numel() * all_x.size(1) < 3 * (std::ssize(w_KN) - 1) * all_x.size(0))
      return multiply(all_x, at::cat(w_KN, -2));
  }
  Tensor y_MN = multiply(x_MK[0], w_KN[0]);
  for (size_t i = 1; i < w_KN.size(); ++i)
    offsets ? void(y_MN.add_(multiply(x_MK[i], w_KN[i]))) : mm_into(y_MN, true, x_MK[i], w_KN[i]);
  return y_MN;
}

Tensor joined_mm_kernel(at::TensorList x, at::TensorList w, const std::optional<Tensor>& offsets) {
  TORCH_CHECK(w.size() > 1 && (x.size() == w.size() || (x.size() == 1 && !offsets)),
              "joined_mm cannot pair ", x.size(), " inputs with ", w.size(), " weights");
  return x.size() == 1 ? join_columns(x[0], w) : add_products(x, w, offsets);
}

}  // namespace

// It enters graphs after tracing, and so needs no Meta kernel.
TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  library.def("joined_mm(Tensor[] x, Tensor[] w, Tensor? offsets) -> Tensor", {kPure});
  declare_cost("switchyard::joined_mm", Cost::kMatmul);
  library.impl("joined_mm",
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, joined_mm_kernel));
}

Tensor joined_mm(at::TensorList x, at::TensorList w, const std::optional<Tensor>& offsets_E) {
  static const auto op = joined_mm_operator().typed<decltype(joined_mm)>();
  return op.call(x, w, offsets_E);
}

c10::OperatorHandle joined_mm_operator() {
  return c10::Dispatcher::singleton().findSchemaOrThrow("switchyard::joined_mm", "");
}

}  // namespace switchyard::kernels
