#include "formats/compressed_tensors.h"

#include "base/error.h"
#include "formats/bit_stream.h"

namespace switchyard::formats {
namespace {

using enum Grid;

constexpr double kSmallestRange = 1e-30;  // Keeps the scale of inputs that were all 0 finite.

enum class Codes : uint8_t { kWords, kSignedBytes, kNibbles, kE4m3 };

Codes codes_of(const PackedLayer& layer) {
  const Encoding& encoding = layer.scheme.weights;
  if (!encoding.is_integer()) return encoding.bits == 4 ? Codes::kNibbles : Codes::kE4m3;
  return layer.packing == Packing::kCompressed ? Codes::kWords : Codes::kSignedBytes;
}

bool packs_zeros(const PackedLayer& layer) {
  const Encoding& encoding = layer.scheme.weights;
  return codes_of(layer) == Codes::kWords && encoding.group_size != kWholeTensor &&
         encoding.group_rows == 1;
}

at::ScalarType scale_type(Grid grid) {
  switch (grid) {
    case kFp8:
      return at::kFloat;
    case kMx:
      return at::kByte;
    case kNvfp4:
      return at::kFloat8_e4m3fn;
    default:
      return at::kHalf;
  }
}

const char* input_scale_name(const Scheme& scheme) {
  return scheme.inputs->grid == kNvfp4 ? "input_global_scale" : "input_scale";
}

Tensor to_signed(const Tensor& codes, int64_t bits) {
  return (codes.to(at::kShort) - (1 << (bits - 1))).to(at::kChar);
}

Tensor from_signed(const Tensor& levels, int64_t bits) {
  return (levels.to(at::kShort) + (1 << (bits - 1))).to(at::kByte);
}

TensorEntry codes_entry(const PackedLayer& layer) {
  const auto& [packing, scheme, n, k] = layer;
  switch (codes_of(layer)) {
    case Codes::kWords:
      return {"weight_packed", at::kInt, {n, words_for(k, scheme.weights.bits)}};
    case Codes::kNibbles:
      return {"weight_packed", at::kByte, {n, (k + 1) / 2}};
    case Codes::kSignedBytes:
      return {"weight", at::kChar, {n, k}};
    default:
      return {"weight", at::kFloat8_e4m3fn, {n, k}};
  }
}

Tensor pack_codes(const PackedLayer& layer, const Tensor& codes) {
  const int64_t bits = layer.scheme.weights.bits;
  switch (codes_of(layer)) {
    case Codes::kWords:
      return pack_bits(codes, bits);
    case Codes::kNibbles:
      return codes.slice(1, 0, {}, 2) + 16 * codes.slice(1, 1, {}, 2);
    case Codes::kSignedBytes:
      return to_signed(codes, bits);
    default:
      return codes.view(at::kFloat8_e4m3fn);
  }
}

Tensor unpack_codes(const PackedLayer& layer, const Tensor& stored) {
  const int64_t bits = layer.scheme.weights.bits;
  switch (codes_of(layer)) {
    case Codes::kWords:
      return unpack_bits(stored, bits, layer.inputs);
    case Codes::kNibbles:
      return at::stack({stored.bitwise_and(15), stored.bitwise_right_shift(4)}, 2)
          .flatten(1)
          .narrow(1, 0, layer.inputs);
    case Codes::kSignedBytes:
      return from_signed(stored, bits);
    default:
      return stored.view(at::kByte);
  }
}

}  // namespace

double largest_input_level(const Encoding& encoding) {
  if (encoding.is_integer()) return 127.5;
  return encoding.grid == kNvfp4 ? kLargestE4m3 * kLargestE2m1 : kLargestE4m3;
}

std::vector<TensorEntry> compressed_entries(const PackedLayer& layer) {
  const Encoding& encoding = layer.scheme.weights;
  std::vector<int64_t> groups{layer.groups_down(), layer.groups_across()};
  if (encoding.group_size == kWholeTensor) groups = {1};

  std::vector<TensorEntry> entries{codes_entry(layer),
                                   {"weight_scale", scale_type(encoding.grid), groups}};
  if (codes_of(layer) == Codes::kWords) entries.push_back({"weight_shape", at::kLong, {2}});
  if (encoding.grid == kAsymmetric) {
    if (packs_zeros(layer)) groups[0] = words_for(layer.outputs, encoding.bits);
    entries.push_back({"weight_zero_point", packs_zeros(layer) ? at::kInt : at::kChar, groups});
  }
  if (encoding.grid == kNvfp4) entries.push_back({"weight_global_scale", at::kFloat, {1}});
  if (layer.scheme.has_input_scale())
    entries.push_back({input_scale_name(layer.scheme), at::kFloat, {1}});
  return entries;
}

Parts pack_compressed(const PackedLayer& layer, const QuantizedWeight& weight) {
  const Scheme& scheme = layer.scheme;
  const int64_t bits = scheme.weights.bits;
  Parts parts{{codes_entry(layer).name, pack_codes(layer, weight.codes)},
              {"weight_scale", weight.scales}};
  if (codes_of(layer) == Codes::kWords)
    parts["weight_shape"] = at::tensor({layer.outputs, layer.inputs}, at::kLong);
  if (scheme.weights.grid == kAsymmetric) {
    parts["weight_zero_point"] =
        packs_zeros(layer) ? pack_bits(weight.zeros.t(), bits).t() : to_signed(weight.zeros, bits);
  }
  if (scheme.weights.grid == kNvfp4) parts["weight_global_scale"] = weight.outer_scales;
  if (scheme.has_input_scale()) {
    const Tensor unit =
        weight.input_range.clamp_min(kSmallestRange) / largest_input_level(*scheme.inputs);
    parts[input_scale_name(scheme)] = scheme.inputs->grid == kNvfp4 ? unit.reciprocal() : unit;
  }
  for (const TensorEntry& entry : compressed_entries(layer))
    parts[entry.name] = parts.at(entry.name).reshape(entry.shape);
  return parts;
}

void check_compressed(const PackedLayer& layer, const Parts& parts, const std::string& name) {
  const int64_t bits = layer.scheme.weights.bits;
  if (codes_of(layer) == Codes::kWords) {
    require(parts.at("weight_shape").equal(at::tensor({layer.outputs, layer.inputs}, at::kLong)),
            "{}.weight_shape is not [{}, {}], which the model's config gives", name, layer.outputs,
            layer.inputs);
  }
  for (const auto& [part, values] : parts) {
    if (values.scalar_type() != at::kChar || bits == 8) continue;
    require(from_signed(values, bits).max().item<int64_t>() < (1 << bits),
            "{}.{} holds values of more than {} bits", name, part, bits);
  }
}

QuantizedWeight unpack_compressed(const PackedLayer& layer, const Parts& parts, Range rows) {
  const Scheme& scheme = layer.scheme;
  const int64_t bits = scheme.weights.bits;
  const auto matrix = [&](const char* name) { return at::atleast_2d(parts.at(name)); };
  QuantizedWeight weight{
      .scheme = scheme,
      .codes = unpack_codes(layer, rows.of(parts.at(codes_entry(layer).name), 0)),
      .scales = matrix("weight_scale")};
  if (scheme.weights.grid == kFp8) weight.scales = weight.scales.to(at::kFloat);
  if (scheme.weights.grid == kAsymmetric) {
    const Tensor stored = matrix("weight_zero_point");
    weight.zeros = packs_zeros(layer)
                       ? unpack_bits(stored.t(), bits, layer.outputs).t().contiguous()
                       : from_signed(stored, bits);
  }
  if (scheme.weights.grid == kNvfp4)
    weight.outer_scales = matrix("weight_global_scale").to(at::kFloat);
  if (scheme.has_input_scale()) {
    const Tensor stored = matrix(input_scale_name(scheme)).to(at::kFloat);
    weight.input_range = (scheme.inputs->grid == kNvfp4 ? stored.reciprocal() : stored) *
                         largest_input_level(*scheme.inputs);
  }
  return weight;
}

}  // namespace switchyard::formats
