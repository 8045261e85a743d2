#include "parallel/expert_parallel.h"

#include <cmath>

#include "kernels/permute.h"
#include "parallel/exchange.h"

namespace switchyard::parallel {
namespace {

std::vector<int64_t> to_host(const Tensor& numbers) {
  const Tensor host = numbers.cpu();
  const auto values = host.accessor<int64_t, 1>();
  std::vector<int64_t> list(values.size(0));
  for (int64_t i = 0; i < values.size(0); ++i) list[i] = values[i];
  return list;
}

}  // namespace

void shard_experts(nn::Module& model, const Group& group) {
  for (const auto& [name, slot] : model.named_parameters()) {
    if (slot->sharding() == nn::Sharding::kByExpert) slot->keep_part(group.rank(), group.size());
  }
}

TokenDispatcher::TokenDispatcher(int64_t num_experts, Group group, DispatchLimits limits,
                                 SequenceSplit split)
    : num_experts_(num_experts),
      group_(std::move(group)),
      limits_(limits),
      split_(std::move(split)),
      local_experts_(num_experts / group_.size()) {
  TORCH_CHECK(num_experts % group_.size() == 0, group_.size(), " ranks cannot split ", num_experts,
              " experts");
}

Itinerary TokenDispatcher::plan(const Tensor& choice_BSK) const {
  Itinerary itinerary{.dropped = at::zeros({}, choice_BSK.options())};
  Tensor choice_TK = choice_BSK.flatten(0, 1);
  if (limits_.capacity_factor) {
    const Tensor overflows_TK = find_overflow(choice_BSK).flatten(0, 1);
    choice_TK = choice_TK.masked_fill(overflows_TK, num_experts_);
    itinerary.dropped = overflows_TK.sum();
  }
  const std::vector<int64_t> rounds =
      limits_.max_rows ? cut_into_rounds(choice_TK) : std::vector<int64_t>();
  itinerary.in_rounds = rounds.size() > 1;
  for (const Tensor& run : itinerary.in_rounds ? choice_TK.split_with_sizes(rounds)
                                               : choice_TK.tensor_split(limits_.chunks)) {
    itinerary.routes.push_back(route(run));
  }
  return itinerary;
}

// Counted per sequence and in order of position, so the same tokens are dropped on every layout.
Tensor TokenDispatcher::find_overflow(const Tensor& choice_BSK) const {
  const Tensor whole_BSK = split_.gather(choice_BSK);
  const double even_share = static_cast<double>(whole_BSK.size(1) * whole_BSK.size(2)) /
                            static_cast<double>(num_experts_);
  const Tensor place_BSK = at::zeros({whole_BSK.size(0), whole_BSK.size(1), num_experts_},
                                     whole_BSK.options().dtype(at::kInt))
                               .scatter_(2, whole_BSK, 1)
                               .cumsum(1, at::kInt)
                               .gather(2, whole_BSK);
  return split_.own(place_BSK > std::ceil(even_share * limits_.capacity_factor.value()));
}

// The tokens in each round. No rank sends another more than its share of the cap in one.
std::vector<int64_t> TokenDispatcher::cut_into_rounds(const Tensor& choice_TK) const {
  const int64_t quota = limits_.max_rows.value() / group_.size();
  const int64_t choices = choice_TK.size(1);
  TORCH_CHECK(quota >= choices, "a round must have room for a token from each rank");
  const std::vector<int64_t> to = to_host(choice_TK.flatten().div(local_experts_, "trunc"));
  std::vector<int64_t> rounds{0};
  std::vector<int64_t> rows(group_.size() + 1);  // The last counts dropped choices.
  for (int64_t t = 0; t < choice_TK.size(0);) {
    bool fits = true;
    for (const int64_t rank : std::span(to).subspan(t * choices, choices))
      fits &= ++rows[rank] <= quota || rank == group_.size();
    if (fits) {
      ++rounds.back();
      ++t;
    } else {
      rounds.push_back(0);
      std::ranges::fill(rows, 0);
    }
  }
  const Tensor count = at::full({1}, std::ssize(rounds), choice_TK.options());
  rounds.resize(group_.all_gather(count).max().item<int64_t>());
  return rounds;
}

Route TokenDispatcher::route(const Tensor& choice_TK) const {
  Route route{.num_tokens = choice_TK.size(0)};
  Tensor expert_UK = choice_TK;  // Counted from this rank's first; others' are local_experts_.
  if (group_.size() > 1) {
    const Tensor goes_PT = at::zeros({group_.size() + 1, route.num_tokens}, choice_TK.options())
                               .scatter_(0, choice_TK.t().div(local_experts_, "trunc"), 1)
                               .narrow(0, 0, group_.size());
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
  const bool all_stay = group_.size() == 1 && !limits_.capacity_factor;
  route.pairs_R =
      all_stay ? order : order.narrow(0, 0, route.offsets_L[-1].item<int64_t>()).clone();
  route.rows_R = route.pairs_R.div(choice_TK.size(1), "trunc");
  return route;
}

TokenDispatcher::Arriving<Dispatched> TokenDispatcher::dispatch(const Tensor& x_TD,
                                                                const Tensor& gate_TK,
                                                                const Route& route) const {
  std::function<std::vector<Tensor>()> arriving = [=] { return std::vector{x_TD, gate_TK}; };
  if (group_.size() > 1) {
    arriving = start_exchange(
        {kernels::gather_rows(x_TD, route.sent), kernels::gather_rows(gate_TK, route.sent)}, group_,
        route.send_rows, route.receive_rows);
  }
  return [arriving, route] {
    const std::vector<Tensor> moved = arriving();
    const Tensor gate_R = kernels::gather_rows(moved[1].flatten().unsqueeze(1), route.pairs_R);
    return Dispatched{moved[0], route.rows_R, gate_R.squeeze(1), route.offsets_L};
  };
}

TokenDispatcher::Arriving<Tensor> TokenDispatcher::combine(const Tensor& y_UD,
                                                           const Route& route) const {
  if (group_.size() == 1) return [y_UD] { return y_UD; };
  return [arriving = start_exchange({y_UD}, group_, route.receive_rows, route.send_rows), route] {
    return kernels::sum_rows(arriving()[0], route.sent, route.num_tokens);
  };
}

}  // namespace switchyard::parallel
