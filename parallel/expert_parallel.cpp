#include "parallel/expert_parallel.h"

#include <torch/csrc/autograd/custom_function.h>

#include "kernels/permute.h"

namespace switchyard::parallel {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Exchange : torch::CustomClassHolder {
  Exchange(Group ranks, std::vector<int64_t> send, std::vector<int64_t> receive)
      : group(std::move(ranks)), send_rows(std::move(send)), receive_rows(std::move(receive)) {}

  Group group;
  std::vector<int64_t> send_rows;
  std::vector<int64_t> receive_rows;
};

// One node for all the tensors of an exchange, so every rank runs their backwards in one order.
// A rank that received nothing still takes part, with tensors of no rows.
struct AllToAll : torch::autograd::Function<AllToAll> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const c10::intrusive_ptr<Exchange>& exchange) {
    context->saved_data["exchange"] = c10::IValue::make_capsule(exchange);
    variable_list outputs;
    for (const Tensor& input : inputs) {
      outputs.push_back(
          exchange->group.all_to_all(input, exchange->send_rows, exchange->receive_rows));
    }
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto exchange =
        c10::static_intrusive_pointer_cast<Exchange>(context->saved_data["exchange"].toCapsule());
    variable_list returned;
    for (const Tensor& grad : grads) {
      returned.push_back(
          exchange->group.all_to_all(grad, exchange->receive_rows, exchange->send_rows));
    }
    returned.emplace_back();  // For `exchange`.
    return returned;
  }
};

variable_list exchange(at::TensorList tensors, const Group& group, const std::vector<int64_t>& send,
                       const std::vector<int64_t>& receive) {
  return AllToAll::apply(tensors, c10::make_intrusive<Exchange>(group, send, receive));
}

std::vector<int64_t> to_host(const Tensor& counts) {
  const Tensor host = counts.cpu();
  const auto values = host.accessor<int64_t, 1>();
  std::vector<int64_t> list(values.size(0));
  for (int64_t i = 0; i < values.size(0); ++i) list[i] = values[i];
  return list;
}

}  // namespace

void shard_experts(nn::Module& model, const Group& group) {
  for (const auto& [name, slot] : model.named_parameters()) {
    if (slot->sharding() != nn::Sharding::kByExpert) continue;
    const int64_t count = (*slot)->size(0) / group.size();
    slot->bind((*slot)->narrow(0, group.rank() * count, count));
  }
}

TokenDispatcher::TokenDispatcher(int64_t num_experts, Group group)
    : group_(std::move(group)), local_experts_(num_experts / group_.size()) {
  TORCH_CHECK(num_experts % group_.size() == 0, group_.size(), " ranks cannot split ", num_experts,
              " experts");
}

Route TokenDispatcher::plan(const Tensor& choice_TK) const {
  Route route{.num_tokens = choice_TK.size(0)};
  Tensor expert_UK = choice_TK;  // Counted from this rank's first; others' are local_experts_.
  if (group_.size() > 1) {
    const Tensor goes_PT = at::zeros({group_.size(), route.num_tokens}, choice_TK.options())
                               .scatter_(0, choice_TK.t().div(local_experts_, "trunc"), 1);
    const Tensor counts_P = goes_PT.sum(1);
    const std::vector<int64_t> one_each(group_.size(), 1);
    route.sent = goes_PT.nonzero().select(1, 1).contiguous();
    route.send_rows = to_host(counts_P);
    route.receive_rows = to_host(group_.all_to_all(counts_P, one_each, one_each));
    expert_UK = group_.all_to_all(choice_TK.index_select(0, route.sent), route.send_rows,
                                  route.receive_rows) -
                group_.rank() * local_experts_;
    expert_UK.masked_fill_((expert_UK < 0) | (expert_UK > local_experts_), local_experts_);
  }
  const auto [sorted, order] = expert_UK.flatten().sort(/*stable=*/true, 0, false);
  route.offsets_L = at::searchsorted(sorted, at::arange(local_experts_, choice_TK.options()),
                                     /*out_int32=*/true, /*right=*/true);
  route.pairs_R =
      group_.size() > 1 ? order.narrow(0, 0, route.offsets_L[-1].item<int64_t>()) : order;
  route.rows_R = route.pairs_R.div(choice_TK.size(1), "trunc");
  return route;
}

Dispatched TokenDispatcher::dispatch(const Tensor& x_TD, const Tensor& gate_TK,
                                     const Route& route) const {
  variable_list moved{x_TD, gate_TK};
  if (group_.size() > 1) {
    for (Tensor& tensor : moved) tensor = kernels::gather_rows(tensor, route.sent);
    moved = exchange(moved, group_, route.send_rows, route.receive_rows);
  }
  const Tensor gate_R = kernels::gather_rows(moved[1].reshape({-1, 1}), route.pairs_R).squeeze(1);
  return {moved[0], route.rows_R, gate_R, route.offsets_L};
}

Tensor TokenDispatcher::combine(const Tensor& y_UD, const Route& route) const {
  if (group_.size() == 1) return y_UD;
  const Tensor returned = exchange({y_UD}, group_, route.receive_rows, route.send_rows)[0];
  return kernels::sum_rows(returned, route.sent, route.num_tokens);
}

}  // namespace switchyard::parallel
