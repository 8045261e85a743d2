#include "parallel/tensor_parallel.h"

#include "kernels/permute.h"

namespace switchyard::parallel {
namespace {

// Where ids stand among `count` from `first` on, and which of them do. The others get index 0.
std::pair<Tensor, Tensor> locate(const Tensor& ids, int64_t first, const c10::SymInt& count) {
  const Tensor index = ids - first;
  const Tensor is_here = (index >= 0) & (index < at::Scalar(count));
  return {index * is_here, is_here};
}

}  // namespace

void shard_matrices(nn::Module& model, const Axis& tensor) {
  for (const auto& [name, slot] : model.named_parameters()) {
    if (slot->sharding() == nn::Sharding::kByOutput || slot->sharding() == nn::Sharding::kByInput)
      slot->keep_part(tensor.rank(), tensor.size());
  }
}

Tensor look_up(const nn::Parameter& table, const Tensor& ids, const Axis& tensor) {
  const auto rows = [&](const Tensor& index) {
    return kernels::gather_rows(*table, index.flatten()).unflatten_symint(0, ids.sym_sizes());
  };
  if (tensor.size() == 1) return rows(ids);
  const auto [index, is_here] = locate(ids, table.first_index(), table->sym_size(0));
  return at::where(is_here.unsqueeze(-1), rows(index), 0);
}

Tensor cross_entropy(const Tensor& x_TD, const Tensor& head_VD, int64_t first_id,
                     const Tensor& labels_T, int64_t ignored, double cap, const Axis& tensor) {
  kernels::HeadOptions options{
      .ignored = ignored, .first_id = first_id, .parts = tensor.size(), .cap = cap};
  if (tensor.size() > 1)
    options.log_sums_T = tensor.stack(kernels::head_log_sums(x_TD, head_VD, cap)).logsumexp(0);
  return kernels::head_loss(x_TD, head_VD, labels_T, options);
}

kernels::LogProbs log_probs(const Tensor& x_TD, const Tensor& head_VD, int64_t first_id,
                            const Tensor& labels_T, int64_t ignored, double cap,
                            const Axis& tensor) {
  kernels::LogProbs whole;
  const Tensor is_scored_T = labels_T != ignored;
  if (tensor.size() == 1) {
    whole = kernels::head_log_probs(x_TD, head_VD, labels_T * is_scored_T, /*chunk=*/0, cap);
  } else {
    const auto [index_T, is_here_T] = locate(labels_T, first_id, head_VD.sym_size(0));
    const kernels::LogProbs own = kernels::head_log_probs(x_TD, head_VD, index_T, /*chunk=*/0, cap);
    const Tensor logits_T = at::where(is_here_T, own.log_probs_T + own.log_sums_T, 0);
    const Tensor by_rank = tensor.stack(at::stack({logits_T, own.log_sums_T}));
    whole.log_sums_T = by_rank.select(1, 1).logsumexp(0);
    whole.log_probs_T = by_rank.select(1, 0).sum(0) - whole.log_sums_T;
  }
  return {at::where(is_scored_T, whole.log_probs_T, 0), whole.log_sums_T};
}

// The runs differ by at most one row, and a gather needs them equal.
Tensor gather_matrix(const Tensor& own_rows, int64_t rows, const Axis& tensor) {
  const int64_t ranks = tensor.size();
  if (rows % ranks == 0) return tensor.gather(own_rows, 0);
  const int64_t padding = rows / ranks + 1 - own_rows.size(0);
  std::vector<Tensor> runs = tensor.stack(at::pad(own_rows, {0, 0, 0, padding})).unbind();
  for (int64_t rank = 0; rank < ranks; ++rank)
    runs[rank] = runs[rank].narrow(0, 0, rows * (rank + 1) / ranks - rows * rank / ranks);
  return at::cat(runs);
}

}  // namespace switchyard::parallel
