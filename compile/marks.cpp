#include "compile/marks.h"

#include <map>

namespace switchyard::compile {
namespace {

struct Marks final : c10::BackendMeta {
  std::map<int64_t, Mark> by_dim;
};

const Marks* marks_of(const at::Tensor& tensor) {
  return dynamic_cast<const Marks*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
}

void set_mark(const at::Tensor& tensor, int64_t dim, Mark mark) {
  auto marks = c10::make_intrusive<Marks>();  // A new one: detached copies share the old.
  if (const Marks* old = marks_of(tensor)) marks->by_dim = old->by_dim;
  marks->by_dim[c10::maybe_wrap_dim(dim, tensor.dim(), false)] = mark;
  tensor.unsafeGetTensorImpl()->set_backend_meta(std::move(marks));
}

}  // namespace

void mark_dynamic(const at::Tensor& tensor, int64_t dim, Bounds bounds) {
  TORCH_CHECK_VALUE(tensor.defined(), "mark_dynamic was given an undefined tensor");
  TORCH_CHECK_VALUE(0 <= bounds.min && bounds.min <= bounds.max, "mark_dynamic: the bounds ",
                    bounds.min, " and ", bounds.max, " allow no size");
  const auto size = tensor.sym_size(dim).maybe_as_int();
  TORCH_CHECK_VALUE(!size || bounds.contain(*size), "mark_dynamic: dimension ", dim, " has size ",
                    *size, ", outside the bounds ", bounds.min, " and ", bounds.max);
  set_mark(tensor, dim, {true, bounds});
}

void mark_static(const at::Tensor& tensor, int64_t dim) {
  TORCH_CHECK_VALUE(tensor.defined(), "mark_static was given an undefined tensor");
  set_mark(tensor, dim, {false});
}

std::optional<Mark> find_mark(const at::Tensor& tensor, int64_t dim) {
  const Marks* marks = marks_of(tensor);
  if (marks == nullptr || !marks->by_dim.contains(dim)) return std::nullopt;
  return marks->by_dim.at(dim);
}

}  // namespace switchyard::compile
