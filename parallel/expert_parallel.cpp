#include "parallel/expert_parallel.h"

#include <c10/util/accumulate.h>

#include <cmath>

#include "kernels/permute.h"
#include "parallel/comm/exchange.h"

namespace switchyard::parallel {
namespace {

// As tensor_split cuts them.
std::vector<int64_t> even_lengths(int64_t total, int64_t parts) {
  std::vector<int64_t> lengths(parts, total / parts);
  for (int64_t i = 0; i < total % parts; ++i) ++lengths[i];
  return lengths;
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

// A choice of `num_experts_` goes nowhere.
DispatchPlan TokenDispatcher::plan(const Tensor& choice_BSK) const {
  DispatchPlan dispatch_plan{.dropped = at::zeros({}, choice_BSK.options())};
  Tensor choice_TK = choice_BSK.flatten(0, 1);
  if (limits_.capacity_factor) {
    const Tensor overflows_TK = find_overflow(choice_BSK).flatten(0, 1);
    choice_TK = choice_TK.masked_fill(overflows_TK, num_experts_);
    dispatch_plan.dropped = overflows_TK.sum();
  }
  group_.communicates() ? plan_together(choice_TK, dispatch_plan)
                        : plan_alone(choice_TK, dispatch_plan);
  return dispatch_plan;
}

// Counted per sequence and in order of position, so the same tokens are dropped on every layout.
Tensor TokenDispatcher::find_overflow(const Tensor& choice_BSK) const {
  const Tensor whole_BSK = split_.gather(choice_BSK);
  const double even_share = static_cast<double>(whole_BSK.size(1) * whole_BSK.size(2)) /
                            static_cast<double>(num_experts_);
  const Tensor place_BSK = at::zeros({whole_BSK.size(0), whole_BSK.size(1), num_experts_ + 1},
                                     whole_BSK.options().dtype(at::kInt))
                               .scatter_(2, whole_BSK, 1)
                               .cumsum(1, at::kInt)
                               .gather(2, whole_BSK);
  const double capacity = std::ceil(even_share * limits_.capacity_factor.value());
  return split_.own((place_BSK > capacity) & (whole_BSK < num_experts_));
}

// Every size follows from the shape of the choices.
void TokenDispatcher::plan_alone(const Tensor& choice_TK, DispatchPlan& dispatch_plan) const {
  const int64_t choices = choice_TK.size(1);
  dispatch_plan.in_rounds = limits_.max_rows && choice_TK.numel() > quota(choices);
  for (const Tensor& run_TK : dispatch_plan.in_rounds ? choice_TK.split(quota(choices) / choices)
                                                      : choice_TK.tensor_split(limits_.chunks)) {
    // On the host it costs nothing to count the rows that were not dropped, and to keep only those.
    const int64_t rows = limits_.capacity_factor && run_TK.is_cpu()
                             ? (run_TK < num_experts_).sum().item<int64_t>()
                             : run_TK.numel();
    dispatch_plan.routes.push_back(
        {.num_tokens = run_TK.size(0),
         .received = kernels::sort_choices(run_TK, 0, num_experts_, rows)});
  }
}

void TokenDispatcher::plan_together(const Tensor& choice_TK, DispatchPlan& dispatch_plan) const {
  const int64_t ranks = group_.size();
  const int64_t me = group_.rank();
  const Tensor rank_KT = choice_TK.t().div(local_experts_, "trunc");
  const Tensor rows_PT = at::zeros({ranks + 1, choice_TK.size(0)}, choice_TK.options())
                             .scatter_add_(0, rank_KT, at::ones_like(rank_KT))
                             .narrow(0, 0, ranks);
  std::vector<int64_t> lengths = even_lengths(choice_TK.size(0), limits_.chunks);
  Tensor sizes_PC2P = gather_sizes(rows_PT, lengths);
  dispatch_plan.in_rounds =
      limits_.max_rows &&
      sizes_PC2P.select(2, 1).flatten(0, 1).sum(0).max().item<int64_t>() > *limits_.max_rows;
  if (dispatch_plan.in_rounds) {
    lengths = cut_into_rounds(rows_PT.cpu(), quota(choice_TK.size(1)));
    sizes_PC2P = gather_sizes(rows_PT, lengths);
  }
  const auto sizes = sizes_PC2P.accessor<int64_t, 4>();
  // A token's choice number p is rank p if it goes there, and otherwise no rank.
  const Tensor destination_TP =
      at::where(rows_PT.t() > 0, at::arange(ranks, rows_PT.options()), ranks);

  for (int64_t c = 0, first = 0; c < std::ssize(lengths); first += lengths[c++]) {
    Route route{.num_tokens = lengths[c]};
    int64_t rows = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      route.send_rows.push_back(sizes[me][c][0][rank]);
      route.receive_rows.push_back(sizes[rank][c][0][me]);
      rows += sizes[rank][c][1][me];
    }
    const auto run_of = [&](const Tensor& x_T) { return x_T.narrow(0, first, lengths[c]); };
    route.sent =
        kernels::sort_choices(run_of(destination_TP), 0, ranks, c10::sum_integers(route.send_rows));
    const Tensor choice_UK = group_.all_to_all(run_of(choice_TK).index_select(0, route.sent.rows_R),
                                               route.send_rows, route.receive_rows);
    route.received = kernels::sort_choices(choice_UK, me * local_experts_, local_experts_, rows);
    dispatch_plan.routes.push_back(std::move(route));
  }
}

// On the host: for each rank and each of its C runs, the tokens and the rows that it has for each
// rank. All ranks get all of them, and so agree on whether any is over the cap.
Tensor TokenDispatcher::gather_sizes(const Tensor& rows_PT,
                                     const std::vector<int64_t>& lengths) const {
  std::vector<Tensor> runs;
  for (const Tensor& run_2PT : at::stack({rows_PT.sign(), rows_PT}).split_with_sizes(lengths, 2))
    runs.push_back(run_2PT.sum(2));
  return group_.all_gather(at::stack(runs).unsqueeze(0)).cpu();
}

// The rows that one rank may send another in a round.
int64_t TokenDispatcher::quota(int64_t choices) const {
  const int64_t share = limits_.max_rows.value() / group_.size();
  TORCH_CHECK(share >= choices, "a round must have room for a token from each rank");
  return share;
}

// The tokens in each round, of which every rank gets as many. `rows_PT` is on the host.
std::vector<int64_t> TokenDispatcher::cut_into_rounds(const Tensor& rows_PT, int64_t quota) const {
  const auto rows = rows_PT.accessor<int64_t, 2>();
  std::vector<int64_t> rounds{0};
  std::vector<int64_t> sent(group_.size());
  for (int64_t t = 0; t < rows_PT.size(1);) {
    bool fits = true;
    for (int64_t rank = 0; rank < group_.size(); ++rank) {
      sent[rank] += rows[rank][t];
      fits &= sent[rank] <= quota;
    }
    if (fits) {
      ++rounds.back();
      ++t;
    } else {
      rounds.push_back(0);
      std::ranges::fill(sent, 0);
    }
  }
  const Tensor count = at::full({1}, std::ssize(rounds), rows_PT.options());
  rounds.resize(group_.all_gather(count).max().item<int64_t>());
  return rounds;
}

TokenDispatcher::Arriving<Dispatched> TokenDispatcher::dispatch(const Tensor& x_TD,
                                                                const Tensor& gate_TK,
                                                                const Route& route) const {
  std::function<std::vector<Tensor>()> arriving = [=] { return std::vector{x_TD, gate_TK}; };
  if (group_.communicates()) {
    const auto leaving = [&](const Tensor& x_T) {
      return kernels::gather_rows(x_T, route.sent.rows_R, route.sent.inverse_TK);
    };
    arriving = start_exchange({leaving(x_TD), leaving(gate_TK)}, group_, route.send_rows,
                              route.receive_rows);
  }
  return [arriving, sorted = route.received] {
    const std::vector<Tensor> moved = arriving();
    const auto column = [](const Tensor& x_UK) { return x_UK.flatten().unsqueeze(1); };
    const Tensor gate_R =
        kernels::gather_rows(column(moved[1]), sorted.pairs_R, column(sorted.inverse_TK));
    return Dispatched{moved[0], sorted.rows_R, gate_R.squeeze(1), sorted.offsets_E,
                      sorted.inverse_TK};
  };
}

TokenDispatcher::Arriving<Tensor> TokenDispatcher::combine(const Tensor& y_UD,
                                                           const Route& route) const {
  if (!group_.communicates()) return [y_UD] { return y_UD; };
  return [arriving = start_exchange({y_UD}, group_, route.receive_rows, route.send_rows), route] {
    return kernels::sum_rows(arriving()[0], route.sent.rows_R, route.num_tokens,
                             route.sent.inverse_TK);
  };
}

}  // namespace switchyard::parallel
