// Expert parallelism: each rank holds an equal, consecutive run of the experts, and tokens travel
// to them. No token is dropped and nothing is padded.
//
// T tokens here, K choices each; U tokens and R (token, expert) rows that reach this rank; L
// experts on this rank.
#pragma once

#include "nn/module.h"
#include "parallel/group.h"

namespace switchyard::parallel {

// Narrows every parameter that is sharded by expert to this rank's experts.
void shard_experts(nn::Module& model, const Group& group);

// Who sends what to whom. It follows from the choices alone.
struct Route {
  int64_t num_tokens = 0;
  Tensor sent;  // Token indices, by destination. A token goes to a rank once, however many of its
                // experts are there.
  std::vector<int64_t> send_rows;
  std::vector<int64_t> receive_rows;
  Tensor pairs_R;    // Indices into the flattened [U, K] choices, sorted by expert.
  Tensor rows_R;     // The same as indices into the U tokens.
  Tensor offsets_L;  // int32: where each expert's rows end.
};

// What this rank's experts work on. They gather, compute, weight and sum back to [U, D].
struct Dispatched {
  Tensor x_UD;
  Tensor rows_R;
  Tensor gate_R;
  Tensor offsets_L;
};

class TokenDispatcher {
 public:
  explicit TokenDispatcher(int64_t num_experts, Group group = {});

  Route plan(const Tensor& choice_TK) const;
  Dispatched dispatch(const Tensor& x_TD, const Tensor& gate_TK, const Route& route) const;
  // Brings the experts' results home and adds up each token's. Returns [T, D].
  Tensor combine(const Tensor& y_UD, const Route& route) const;

 private:
  Group group_;
  int64_t local_experts_;
};

}  // namespace switchyard::parallel
