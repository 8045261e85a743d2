// Rows of codes as little-endian bit streams in int32 words: code i starts at bit i * bits, so at 3
// bits some straddle two words. Each row starts a new word.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::formats {

inline int64_t words_for(int64_t codes, int64_t bits) { return (codes * bits + 31) / 32; }

// Both take a matrix, and give one on the CPU.
at::Tensor pack_bits(const at::Tensor& codes, int64_t bits);
at::Tensor unpack_bits(const at::Tensor& words, int64_t bits, int64_t codes_per_row);

}  // namespace switchyard::formats
