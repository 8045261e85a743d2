#include "models/gguf_spec.h"

#include <ATen/ATen.h>

namespace switchyard::models {

GgufTensor centred_norm(std::string role) {
  return {.role = std::move(role),
          .to_file = [](const at::Tensor& weight) { return weight + 1; },
          .from_file = [](const at::Tensor& gain) { return gain - 1; }};
}

GgufTensor::Function paired_rows(int64_t head_dim, int64_t rope_dim) {
  return [=](const at::Tensor& rows) {
    const auto parts =
        rows.view({-1, head_dim}).split_with_sizes({head_dim - rope_dim, rope_dim}, 1);
    return at::cat({parts[0], parts[1].unflatten(1, {2, -1}).mT().flatten(1)}, 1).flatten();
  };
}

GgufTensor::Function rows_of_heads(int64_t head_dim, int64_t first, int64_t count) {
  return [=](const at::Tensor& rows) {
    return rows.view({-1, head_dim}).narrow(1, first, count).flatten();
  };
}

}  // namespace switchyard::models
