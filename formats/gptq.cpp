#include "formats/gptq.h"

#include "base/error.h"
#include "formats/bit_stream.h"

namespace switchyard::formats {
namespace {

using enum Packing;

bool lowers_zeros(Packing packing) { return packing == kGptq || packing == kGptqIndexed; }

int64_t middle_code(const PackedLayer& layer) {
  return int64_t{1} << (layer.scheme.weights.bits - 1);
}

Tensor group_of_each_input(const PackedLayer& layer) {
  return at::arange(layer.inputs, at::kInt).floor_divide(layer.scheme.weights.width(layer.inputs));
}

Tensor pack_awq(const Tensor& codes) {
  return pack_bits(codes.unflatten(1, {-1, 4, 2}).mT().flatten(1), 4);
}

// With the padding of the last word.
Tensor unpack_awq(const Tensor& words) {
  return unpack_bits(words, 4, 8 * words.size(1)).unflatten(1, {-1, 2, 4}).mT().flatten(1);
}

Tensor unpack_qweight(const PackedLayer& layer, const Tensor& qweight, Range rows) {
  if (layer.packing != kAwq)
    return unpack_bits(rows.of(qweight.t(), 0), layer.scheme.weights.bits, layer.inputs);
  const Tensor codes_KN = unpack_awq(qweight.slice(1, rows.first / 8, (rows.end() + 7) / 8));
  rows.first %= 8;
  return rows.of(codes_KN, 1).t().contiguous();
}

Tensor unpack_zeros(const PackedLayer& layer, const Tensor& qzeros) {
  const int64_t bits = layer.scheme.weights.bits;
  if (layer.packing == kAwq) return unpack_awq(qzeros).narrow(1, 0, layer.outputs);
  if (!lowers_zeros(layer.packing)) return unpack_bits(qzeros, bits, layer.outputs);
  if (bits == 3) return unpack_bits(qzeros, bits, layer.outputs) + 1;
  // Where auto-round lowers a zero point of 0, it borrows from the next one in the word. Adding to
  // whole words pays that back.
  const Tensor ones = pack_bits(at::ones({1, layer.outputs}, at::kByte), bits);
  return unpack_bits((qzeros.to(at::kLong) + ones).to(at::kInt), bits, layer.outputs);
}

}  // namespace

std::vector<TensorEntry> gptq_entries(const PackedLayer& layer) {
  const auto& [packing, scheme, n, k] = layer;
  const int64_t bits = scheme.weights.bits;
  const int64_t groups = layer.groups_across();
  std::vector<TensorEntry> entries{{"qweight", at::kInt, {words_for(k, bits), n}},
                                   {"qzeros", at::kInt, {groups, words_for(n, bits)}},
                                   {"scales", at::kHalf, {groups, n}}};
  if (packing == kAwq) entries[0].shape = {k, words_for(n, bits)};
  if (packing == kGptqIndexed) entries.push_back({"g_idx", at::kInt, {k}});
  return entries;
}

Parts pack_gptq(const PackedLayer& layer, const QuantizedWeight& weight) {
  const int64_t bits = layer.scheme.weights.bits;
  const Tensor scales_CN = weight.scales.t();
  Tensor zeros_CN = weight.scheme.weights.grid == Grid::kAsymmetric
                        ? weight.zeros.t()
                        : at::full(scales_CN.sizes(), middle_code(layer), at::kByte);
  if (layer.packing == kAwq) {
    return {{"qweight", pack_awq(weight.codes.t())},
            {"qzeros", pack_awq(zeros_CN)},
            {"scales", scales_CN}};
  }
  if (lowers_zeros(layer.packing)) {
    TORCH_CHECK(zeros_CN.min().item<int64_t>() > 0, "this packing cannot hold a zero point of 0");
    zeros_CN = zeros_CN - 1;
  }
  Parts parts{{"qweight", pack_bits(weight.codes, bits).t()},
              {"qzeros", pack_bits(zeros_CN, bits)},
              {"scales", scales_CN}};
  if (layer.packing == kGptqIndexed) parts["g_idx"] = group_of_each_input(layer);
  return parts;
}

void check_gptq(const PackedLayer& layer, const Parts& parts, const std::string& name) {
  require(layer.packing != kGptqIndexed || parts.at("g_idx").equal(group_of_each_input(layer)),
          "{}.g_idx reorders the inputs, as desc_act does, which is not supported yet", name);
  if (layer.scheme.weights.bits != 3 || !lowers_zeros(layer.packing)) return;
  require(unpack_zeros(layer, parts.at("qzeros")).max().item<int64_t>() < 8,
          "{}.qzeros is corrupt: it was given a zero point of 0, which this packing cannot hold",
          name);
}

QuantizedWeight unpack_gptq(const PackedLayer& layer, const Parts& parts, Range rows) {
  QuantizedWeight weight{.scheme = layer.scheme,
                         .codes = unpack_qweight(layer, parts.at("qweight"), rows),
                         .scales = parts.at("scales").t().contiguous()};
  // Loaders use the stored zero points, whatever the config says of symmetry.
  const Tensor zeros_CN = unpack_zeros(layer, parts.at("qzeros"));
  Grid& grid = weight.scheme.weights.grid;
  if (zeros_CN.ne(middle_code(layer)).any().item<bool>()) grid = Grid::kAsymmetric;
  if (grid == Grid::kAsymmetric) weight.zeros = zeros_CN.t().contiguous();
  return weight;
}

}  // namespace switchyard::formats
