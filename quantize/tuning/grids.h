// The arithmetic of each grid, written once for tuning, searching and exporting. It can be traced,
// and rounding differentiates as the identity.
//
// C runs of J groups of G weights. J is 1, except that a K-quant's run is a super-block.
#pragma once

#include "formats/quantized_weight.h"

namespace switchyard::quantize {

using at::Tensor;

// A weight is step * level + floor. All are [C, J, 1] or [C, 1, 1], in float32.
struct Scales {
  Tensor step;
  Tensor floor;  // Undefined is 0.
  Tensor zero;   // The code of level 0, if the groups have their own.
  // What QuantizedWeight holds.
  Tensor scales;
  Tensor zeros;
  Tensor outer_scales;
  Tensor outer_zeros;
};

// For groups that are to cover `low` to `high`. Only NVFP4 reads `largest_C11`, its tensor's.
Scales find_scales(const formats::Encoding& encoding, const Tensor& low_CJ1, const Tensor& high_CJ1,
                   const Tensor& largest_C11);

// `offset_CJG` is added before rounding, in steps of the grid. A level beyond the grid's ends
// passes no gradient. Nor does one on them, unless `ends_learn`.
Tensor find_levels(const formats::Encoding& encoding, const Scales& scales,
                   const Tensor& weight_CJG, const Tensor& offset_CJG, bool ends_learn);

// As uint8.
Tensor codes_of_levels(const formats::Encoding& encoding, const Scales& scales,
                       const Tensor& level_CJG);

// With the types that QuantizedWeight has, in the shapes of the arguments.
formats::QuantizedWeight encode(const formats::Encoding& encoding, const Scales& scales,
                                const Tensor& codes_CJG);

}  // namespace switchyard::quantize
