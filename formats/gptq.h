// GPTQ's and AWQ's layouts of b-bit integers, for N outputs, K inputs and C groups per output.
//
//                     GPTQ             AWQ, 4 bits only
//   qweight, int32    [K b / 32, N]    [K, N / 8]
//   qzeros, int32     [C, N b / 32]    [C, N / 8]
//   scales, float16   [C, N]           [C, N]
//   g_idx, int32      [K], optional
//
// GPTQ's codes are bit streams. An AWQ word holds eight outputs, in the order 0 2 4 6 1 3 5 7.
#pragma once

#include "formats/packed_layer.h"

namespace switchyard::formats {

std::vector<TensorEntry> gptq_entries(const PackedLayer& layer);
Parts pack_gptq(const PackedLayer& layer, const QuantizedWeight& weight);
void check_gptq(const PackedLayer& layer, const Parts& parts, const std::string& name);
// The codes of those rows, with the scales and zeros of all.
QuantizedWeight unpack_gptq(const PackedLayer& layer, const Parts& parts, Range rows);

}  // namespace switchyard::formats
