// Small floats that share a scale with their neighbours, for weights of N outputs and K inputs.
// The shape functions also take a stack of them, and reject tensors that do not fit together.
#pragma once

#include "formats/window.h"

namespace switchyard::formats {

// DeepSeek's FP8 (arXiv:2412.19437, section 3.3.2): E4M3 codes [N, K], times one scale for each
// block. The blocks along the last rows and columns may be smaller.
struct Fp8Block {
  int64_t rows;
  int64_t columns;
};

std::vector<int64_t> fp8_shape(const Tensor& codes, const Tensor& scales, Fp8Block block,
                               const std::string& name);
Tensor unpack_fp8(const Tensor& codes, const Tensor& scales, Fp8Block block, const Window& window);

// MXFP4 as GPT-OSS stores it: bytes [N, K / 32, 16] that hold two E2M1 codes each, the lower
// first, and bytes [N, K / 32] that hold a power of two, biased by 127.
std::vector<int64_t> mxfp4_shape(const Tensor& blocks, const Tensor& scales,
                                 const std::string& name);
Tensor unpack_mxfp4(const Tensor& blocks, const Tensor& scales, const Window& window);

}  // namespace switchyard::formats
