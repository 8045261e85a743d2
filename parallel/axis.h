#pragma once

#include "parallel/comm/group.h"

namespace switchyard::parallel {

// A group whose collectives are registered operators of fixed size, each the other's derivative. So
// they may stand inside a compiled region, which keeps them in order. With one rank they are the
// identity, and leave no trace.
class Axis {
 public:
  Axis() = default;
  explicit Axis(Group group);

  int64_t rank() const { return group_->rank(); }
  int64_t size() const { return group_->size(); }

  // Every rank's tensor, along a new first dimension.
  Tensor stack(const Tensor& x) const;
  // Every rank's tensor, joined along `dim`.
  Tensor gather(const Tensor& x, int64_t dim) const;
  // This rank's part, along `dim`, of the sum of every rank's tensor. It adds in at least float32.
  Tensor scatter_sum(const Tensor& x, int64_t dim) const;
  // Sends x[r] to rank r, and returns what each rank sent here.
  Tensor exchange(const Tensor& x) const;

 private:
  std::shared_ptr<const Group> group_ = std::make_shared<Group>();
  int64_t id_ = -1;  // How the operators find the group.
};

}  // namespace switchyard::parallel
