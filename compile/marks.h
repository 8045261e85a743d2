// Saying, of one dimension of one tensor, whether regions should expect its size to change. A mark
// outranks the region's ShapePolicy. It is on this tensor alone, not on its views or on what is
// computed from it.
#pragma once

#include <ATen/core/Tensor.h>

#include <limits>

namespace switchyard::compile {

struct Bounds {
  int64_t min = 0;
  int64_t max = std::numeric_limits<int64_t>::max();

  bool contain(int64_t size) const { return min <= size && size <= max; }
};

// One graph serves every size within `bounds`, by default 0 and 1 too. Code that would fix the size
// is a FixedDimensionError.
void mark_dynamic(const at::Tensor& tensor, int64_t dim, Bounds bounds = {});
// Each size gets a graph of its own.
void mark_static(const at::Tensor& tensor, int64_t dim);

struct Mark {
  bool dynamic;
  Bounds bounds;
};
std::optional<Mark> find_mark(const at::Tensor& tensor, int64_t dim);

}  // namespace switchyard::compile
