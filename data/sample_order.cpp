#include "data/sample_order.h"

#include <bit>
#include <utility>

#include "base/hash.h"

namespace switchyard::data {

// A Feistel network permutes a power of four without a table. Applying it again until the result
// is in range permutes any count (Black and Rogaway's cycle walking).
int64_t SampleOrder::window(int64_t cursor) const {
  if (!shuffle_) return cursor % num_windows_;
  constexpr uint64_t kRounds = 8;
  const auto count = static_cast<uint64_t>(num_windows_);
  const uint64_t key = hash_number(cursor / num_windows_, seed_);
  const auto half = static_cast<unsigned>(std::bit_width(count) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  uint64_t index = cursor % num_windows_;
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (hash_number(right * kRounds + round, key) & mask));
    }
    index = left << half | right;
  } while (index >= count);
  return static_cast<int64_t>(index);
}

SampleOrder SampleOrder::of_source(uint64_t source, int64_t num_windows) const {
  return {num_windows, shuffle_, hash_number(source, ~seed_)};
}

}  // namespace switchyard::data
