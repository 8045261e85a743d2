// The part of a matrix that a reader wants, so that it need not touch the rest.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::formats {

using at::Tensor;

struct Range {
  int64_t first = 0;
  int64_t count = 0;
  int64_t step = 1;

  Tensor of(const Tensor& x, int64_t dim) const { return x.slice(dim, first, end(), step); }
  Tensor indices() const { return at::arange(first, end(), step, at::kLong); }
  // Those of these indices that `part` picks.
  Range operator[](const Range& part) const {
    return {first + part.first * step, part.count, part.step * step};
  }
  int64_t end() const { return first + count * step; }
};

struct Window {
  Range rows;
  Range columns;

  // Any tensor is a matrix: its first dimension, by all the others.
  static Window whole(at::IntArrayRef sizes) {
    Window all{{0, sizes.empty() ? 1 : sizes[0]}, {0, 1}};
    for (size_t i = 1; i < sizes.size(); ++i) all.columns.count *= sizes[i];
    return all;
  }

  Tensor of(const Tensor& x) const {
    const Window all = whole(x.sizes());
    return columns.of(rows.of(x.reshape({all.rows.count, all.columns.count}), 0), 1);
  }
};

}  // namespace switchyard::formats
