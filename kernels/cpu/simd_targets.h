// The instruction sets that Highway compiles for. Include this before any Highway header.
#pragma once

// Each target costs build time. AVX3_ZEN4 has AMD's bfloat16 and integer dot products. Intel's
// successors of AVX-512 run the AVX3 code, since none has been timed. The scalable targets cannot
// put vectors in arrays.
#define HWY_DISABLED_TARGETS                                                                       \
  (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3_DL / 2 - 1) | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | \
   HWY_SVE2_128 | HWY_RVV)
