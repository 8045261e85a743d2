// GGUF's blocks, each of which holds a run of one row's codes together with their scales.
#pragma once

#include "formats/gguf_layout.h"
#include "formats/quantized_weight.h"

namespace switchyard::formats {

std::optional<Scheme> scheme_of(const GgufType& type);  // None for floats.
std::optional<GgufType> gguf_type_of(const Scheme& scheme);

// uint8, [N, the bytes of a row]. The scheme must have a type, whose blocks divide the rows.
Tensor pack_gguf(const QuantizedWeight& weight);
// From such rows to float32, [N, K]. It takes F16 and F32 too.
Tensor decode_gguf(const Tensor& rows, const GgufType& type);

}  // namespace switchyard::formats
