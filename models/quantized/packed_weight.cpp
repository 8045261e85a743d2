#include "models/quantized/packed_weight.h"

#include "formats/bit_stream.h"
#include "kernels/matmul.h"

namespace switchyard::models {
namespace {

using kernels::PackedMatrix;

int64_t outputs_of(const PackedWeight::Matrix& matrix) {
  const auto* packed = std::get_if<PackedMatrix>(&matrix);
  return packed ? packed->outputs : std::get<Tensor>(matrix).size(0);
}

}  // namespace

PackedMatrix pack(const formats::QuantizedWeight& weight, at::Device device) {
  const formats::Encoding& encoding = weight.scheme.weights;
  TORCH_CHECK(encoding.is_integer(), "cannot pack ", weight.scheme.name());
  const int64_t outputs = weight.codes.size(0);
  const int64_t inputs = weight.codes.size(1);
  const auto per_row = [&](const Tensor& x_RC) {
    const int64_t height = encoding.height(outputs);
    return height == 1 ? x_RC : x_RC.repeat_interleave(height, 0).narrow(0, 0, outputs);
  };
  const bool has_zeros = encoding.grid == formats::Grid::kAsymmetric;
  return PackedMatrix({.words_NW = formats::pack_bits(weight.codes, encoding.bits),
                       .scales_NC = per_row(weight.scales),
                       .zeros_NC = has_zeros ? per_row(weight.zeros) : Tensor(),
                       .bits = encoding.bits,
                       .group_size = encoding.width(inputs),
                       .inputs = inputs},
                      device);
}

PackedWeight::PackedWeight(std::vector<Matrix> matrices)
    : matrices_(std::move(matrices)), outputs_(outputs_of(matrices_.at(0))) {}

Tensor PackedWeight::multiply(const Operands& in) const {
  if (in.offsets_L.defined()) {
    const Tensor ends = in.offsets_L.cpu().contiguous();
    return multiply_groups(in.x,
                           {ends.const_data_ptr<int32_t>(), static_cast<size_t>(ends.numel())});
  }
  TORCH_CHECK(matrices_.size() == 1, "one group of rows cannot meet ", matrices_.size(),
              " matrices");
  const auto* packed = std::get_if<PackedMatrix>(&matrices_.front());
  if (packed == nullptr) return kernels::linear(in.x, std::get<Tensor>(matrices_.front()));
  at::DimVector sizes(in.x.sizes());
  sizes.back() = outputs_;
  Tensor y = at::empty(sizes, in.x.options());
  kernels::multiply_packed(std::array{kernels::PackedProduct{in.x, packed, y}});
  return y;
}

Tensor PackedWeight::multiply_groups(const Tensor& x_RK, std::span<const int32_t> ends) const {
  TORCH_CHECK(ends.size() == matrices_.size(), ends.size(), " groups of rows cannot meet ",
              matrices_.size(), " matrices");
  const Tensor dense_RK = x_RK.contiguous();
  Tensor y_RN = at::empty({x_RK.size(0), outputs_}, x_RK.options());
  std::vector<kernels::PackedProduct> products;
  int64_t first = 0;
  for (size_t e = 0; e < ends.size(); first = ends[e++]) {
    if (ends[e] == first) continue;
    if (const auto* packed = std::get_if<PackedMatrix>(&matrices_[e])) {
      products.push_back({dense_RK, packed, y_RN, first, ends[e]});
    } else {
      const auto own = [&](const Tensor& x_R) { return x_R.narrow(0, first, ends[e] - first); };
      own(y_RN).copy_(kernels::linear(own(x_RK), std::get<Tensor>(matrices_[e])));
    }
  }
  kernels::multiply_packed(products);
  if (first < y_RN.size(0)) y_RN.slice(0, first).zero_();
  return y_RN;
}

std::optional<Operands> PackedWeight::fold(const Operands& in) const {
  if (in.offsets_L.defined()) return std::nullopt;
  const auto* packed = std::get_if<PackedMatrix>(&matrices_.front());
  const Tensor floats =
      packed ? kernels::expand_packed(*packed) : std::get<Tensor>(matrices_.front());
  return Operands{in.x, floats.to(in.x.scalar_type())};
}

int64_t PackedWeight::bytes() const {
  int64_t total = 0;
  for (const Matrix& matrix : matrices_) {
    const auto* packed = std::get_if<PackedMatrix>(&matrix);
    total += packed ? packed->bytes() : static_cast<int64_t>(std::get<Tensor>(matrix).nbytes());
  }
  return total;
}

}  // namespace switchyard::models
