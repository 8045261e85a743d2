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

Tensor cross_entropy(const Tensor& logits_TV, const Tensor& labels_T, int64_t first_id,
                     int64_t ignored, const Axis& tensor) {
  if (tensor.size() == 1)
    return at::cross_entropy_loss(logits_TV, labels_T, /*weight=*/{}, at::Reduction::Sum, ignored);
  const auto [index_T, is_here_T] = locate(labels_T, first_id, logits_TV.sym_size(1));
  const Tensor right_T =
      at::where(is_here_T, logits_TV.gather(1, index_T.unsqueeze(1)).squeeze(1), 0);
  const Tensor parts_P2T = tensor.stack(at::stack({logits_TV.logsumexp(1), right_T}));
  const Tensor loss_T = parts_P2T.select(1, 0).logsumexp(0) - parts_P2T.select(1, 1).sum(0);
  return at::where(labels_T != ignored, loss_T, 0).sum() / tensor.size();
}

}  // namespace switchyard::parallel
