// The layouts of compressed-tensors, for N outputs, K inputs and R by C groups.
//
//   b-bit integers   weight_packed, int32 [N, K b / 32], a bit stream, with weight_shape;
//                    or weight, int8 [N, K], less the middle code
//   E2M1             weight_packed, uint8 [N, K / 2], the lower code first
//   E4M3             weight [N, K]
//
// All have a weight_scale [R, C]. Asymmetric integers add weight_zero_point, in the form of their
// codes but packed along N. NVFP4 adds weight_global_scale. A calibrated scale of the inputs is
// input_scale, or for NVFP4 input_global_scale.
#pragma once

#include "formats/packed_layer.h"

namespace switchyard::formats {

// The magnitude that the largest input is scaled to.
double largest_input_level(const Encoding& encoding);

std::vector<TensorEntry> compressed_entries(const PackedLayer& layer);
Parts pack_compressed(const PackedLayer& layer, const QuantizedWeight& weight);
void check_compressed(const PackedLayer& layer, const Parts& parts, const std::string& name);
// The codes of those rows, with the scales and zeros of all.
QuantizedWeight unpack_compressed(const PackedLayer& layer, const Parts& parts, Range rows);

}  // namespace switchyard::formats
