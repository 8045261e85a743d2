#include "parallel/axis.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <mutex>

#include "kernels/registry.h"

namespace switchyard::parallel {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

std::mutex groups_mutex;
std::vector<std::weak_ptr<const Group>> groups;

std::shared_ptr<const Group> find_group(int64_t id) {
  const std::scoped_lock lock(groups_mutex);
  std::shared_ptr<const Group> group = groups.at(id).lock();
  TORCH_CHECK(group, "a collective outlived its Axis");
  return group;
}

// [...] to [ranks, ...], and back.
Tensor all_gather(const Tensor& x, int64_t group) {
  static const auto op = kernels::find_operator<decltype(all_gather)>("switchyard::all_gather");
  return op.call(x, group);
}

Tensor reduce_scatter(const Tensor& x, int64_t group) {
  static const auto op =
      kernels::find_operator<decltype(reduce_scatter)>("switchyard::reduce_scatter");
  return op.call(x, group);
}

Tensor all_to_all(const Tensor& x, int64_t group) {
  static const auto op = kernels::find_operator<decltype(all_to_all)>("switchyard::all_to_all");
  return op.call(x, group);
}

Tensor all_to_all_meta(const Tensor& x, int64_t) {
  return at::empty_symint(x.sym_sizes(), x.options());
}

Tensor all_to_all_kernel(const Tensor& x, int64_t group) {
  const std::vector<int64_t> rows(x.size(0), 1);
  return find_group(group)->all_to_all(x.contiguous(), rows, rows);
}

Tensor all_gather_meta(const Tensor& x, int64_t group) {
  std::vector<c10::SymInt> sizes = x.sym_sizes().vec();
  sizes.insert(sizes.begin(), find_group(group)->size());
  return at::empty_symint(sizes, x.options());
}

Tensor reduce_scatter_meta(const Tensor& x, int64_t) {
  return at::empty_symint(x.sym_sizes().slice(1), x.options());
}

Tensor all_gather_kernel(const Tensor& x, int64_t group) {
  return find_group(group)->all_gather(x.unsqueeze(0));
}

Tensor reduce_scatter_kernel(const Tensor& x, int64_t group) {
  const Tensor sum =
      at::zeros(x.sizes().slice(1), x.options().dtype(at::toOpMathType(x.scalar_type())));
  find_group(group)->start_add_scattered(sum.view(-1), x.contiguous().view(-1))();
  return sum.to(x.scalar_type());
}

using Collective = Tensor (*)(const Tensor&, int64_t);

template <Collective kForward, Collective kBackward>
struct Pair : torch::autograd::Function<Pair<kForward, kBackward>> {
  static Tensor forward(AutogradContext* context, const Tensor& x, int64_t group) {
    context->saved_data["group"] = group;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return kForward(x, group);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {kBackward(grads[0], context->saved_data["group"].toInt()), Tensor()};
  }

  static Tensor call(const Tensor& x, int64_t group) { return Pair::apply(x, group); }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  const auto define = [&](const std::string& name, Collective kernel, Collective meta,
                          Collective autograd) {
    library.def((name + "(Tensor x, int group) -> Tensor").c_str());
    library.impl(name.c_str(), torch::dispatch(DispatchKey::CompositeExplicitAutograd, kernel));
    library.impl(name.c_str(), torch::dispatch(DispatchKey::Meta, meta));
    library.impl(name.c_str(), torch::dispatch(DispatchKey::Autograd, autograd));
  };
  define("all_gather", all_gather_kernel, all_gather_meta, Pair<all_gather, reduce_scatter>::call);
  define("reduce_scatter", reduce_scatter_kernel, reduce_scatter_meta,
         Pair<reduce_scatter, all_gather>::call);
  define("all_to_all", all_to_all_kernel, all_to_all_meta, Pair<all_to_all, all_to_all>::call);
}

Axis::Axis(Group group) : group_(std::make_shared<Group>(std::move(group))) {
  const std::scoped_lock lock(groups_mutex);
  id_ = std::ssize(groups);
  groups.push_back(group_);
}

Tensor Axis::stack(const Tensor& x) const {
  return size() == 1 ? x.unsqueeze(0) : all_gather(x, id_);
}

Tensor Axis::gather(const Tensor& x, int64_t dim) const {
  return size() == 1 ? x : stack(x).movedim(0, dim).flatten(dim, dim + 1);
}

Tensor Axis::scatter_sum(const Tensor& x, int64_t dim) const {
  return size() == 1 ? x : reduce_scatter(x.unflatten(dim, {size(), -1}).movedim(dim, 0), id_);
}

Tensor Axis::exchange(const Tensor& x) const { return size() == 1 ? x : all_to_all(x, id_); }

}  // namespace switchyard::parallel
