#pragma once

#include <xxhash.h>

#include <cstdint>
#include <string_view>

namespace switchyard {

// Stable across machines and releases: seeds, cache keys and fingerprints rest on it.
inline uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

inline uint64_t hash_number(uint64_t number, uint64_t seed) {
  return XXH3_64bits_withSeed(&number, sizeof number, seed);
}

}  // namespace switchyard
