#pragma once

#include <cstdint>

namespace switchyard::data {

// Which window the job's n-th sample is. It depends on the seed and on n alone, so every layout
// sees the same order and a position in the data is a single number. Each pass visits every window
// once, in an order of its own.
class SampleOrder {
 public:
  SampleOrder(int64_t num_windows, bool shuffle, uint64_t seed)
      : num_windows_(num_windows), shuffle_(shuffle), seed_(seed) {}

  int64_t window(int64_t cursor) const;
  // The order within one source of a mix, which is unrelated to that within the others.
  SampleOrder of_source(uint64_t source, int64_t num_windows) const;

 private:
  int64_t num_windows_;
  bool shuffle_;
  uint64_t seed_;
};

}  // namespace switchyard::data
