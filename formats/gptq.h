// The GPTQ layout of an integer linear layer with N outputs, K inputs and C groups per output.
// Codes are a little-endian bit stream in int32 words, so at 3 bits some straddle two words.
#pragma once

#include "formats/window.h"

namespace switchyard::formats {

struct GptqLayer {
  Tensor qweight;  // int32 [K * bits / 32, N]
  Tensor qzeros;   // int32 [C, N * bits / 32], each zero point less one
  Tensor scales;   // float16 [C, N]
};

// `codes_NK` lie in [0, 2^bits), around the zero point 2^(bits - 1). 32 must divide N and K.
GptqLayer pack_gptq(const Tensor& codes_NK, const Tensor& scales_NC, int64_t bits);

// The inputs per group. A group size below 1, or above K, means one group per output.
inline int64_t group_width(int64_t group_size, int64_t k) {
  return group_size < 1 ? k : std::min(group_size, k);
}

// {N, K}. Rejects tensors that do not fit together, calling the layer `name`.
std::vector<int64_t> gptq_shape(const GptqLayer& layer, int64_t bits, int64_t group_size,
                                const std::string& name);
// That part of the float32 weights [N, K].
Tensor unpack_gptq(const GptqLayer& layer, int64_t bits, int64_t group_size, const Window& window);

}  // namespace switchyard::formats
