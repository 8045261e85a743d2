// Expert parallelism: each rank holds an equal, consecutive run of the experts, and tokens travel
// to them. Nothing is padded, and no token is dropped unless a capacity is set.
//
// T tokens here, K choices each; U tokens and R (token, expert) rows that reach this rank; L
// experts on this rank; P ranks.
#pragma once

#include "kernels/counting_sort.h"
#include "nn/module.h"
#include "parallel/sequence.h"

namespace switchyard::parallel {

// Narrows every parameter that is sharded by expert to this rank's experts.
void shard_experts(nn::Module& model, const Group& group);

// Who sends what to whom. It follows from the choices alone.
struct Route {
  int64_t num_tokens = 0;
  // The tokens by destination. One goes to a rank once, however many of its experts are there.
  kernels::SortedChoices sent;
  std::vector<int64_t> send_rows;
  std::vector<int64_t> receive_rows;
  // The [U, K] choices that arrive, by expert. Any rows after the last expert's were dropped.
  kernels::SortedChoices received;
};

// The routes of consecutive runs of a layer's tokens. Every rank has as many; some may be empty.
struct DispatchPlan {
  std::vector<Route> routes;
  bool in_rounds = false;  // Together they could exceed the row cap, so one must follow another.
  Tensor dropped;          // How many of this rank's choices found their expert full.
};

// What this rank's experts work on. They gather, compute, weight and sum back to [U, D].
struct Dispatched {
  Tensor x_UD;
  Tensor rows_R;
  Tensor gate_R;
  Tensor offsets_L;
  Tensor inverse_UK;  // Of the rows. It is optional; see kernels/permute.h.
};

struct DispatchLimits {
  // The most rows that may reach a rank at once. At least K for each rank of the group.
  std::optional<int64_t> max_rows;
  // An expert takes the first ceil(factor * S * K / E) tokens of each sequence that choose it.
  std::optional<double> capacity_factor;
  int64_t chunks = 1;  // Within the row cap, tokens travel in this many runs.
};

class TokenDispatcher {
 public:
  // Calling it waits for an exchange. What is computed before that overlaps with the exchange, and
  // does so in the backward too.
  template <typename T>
  using Arriving = std::function<T()>;

  explicit TokenDispatcher(int64_t num_experts, Group group = {}, DispatchLimits limits = {},
                           SequenceSplit split = {});

  // The only call here that makes the host wait for the device: once, if the group communicates.
  // The hosts talk to each other only if a rank would get more rows than the cap.
  DispatchPlan plan(const Tensor& choice_BSK) const;
  Arriving<Dispatched> dispatch(const Tensor& x_TD, const Tensor& gate_TK,
                                const Route& route) const;
  // Brings the experts' results home and adds up each token's, to [T, D].
  Arriving<Tensor> combine(const Tensor& y_UD, const Route& route) const;

 private:
  Tensor find_overflow(const Tensor& choice_BSK) const;
  void plan_alone(const Tensor& choice_TK, DispatchPlan& dispatch_plan) const;
  void plan_together(const Tensor& choice_TK, DispatchPlan& dispatch_plan) const;
  Tensor gather_sizes(const Tensor& rows_PT, const std::vector<int64_t>& lengths) const;
  int64_t quota(int64_t choices) const;
  std::vector<int64_t> cut_into_rounds(const Tensor& rows_PT, int64_t quota) const;

  int64_t num_experts_;  // As a choice, it is one that was dropped.
  Group group_;
  DispatchLimits limits_;
  SequenceSplit split_;
  int64_t local_experts_;
};

}  // namespace switchyard::parallel
