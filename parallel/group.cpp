#include "parallel/group.h"

#include <ATen/record_function.h>

#include <c10/util/accumulate.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace switchyard::parallel {
namespace {

Tensor empty_rows(const Tensor& like, int64_t rows) {
  std::vector<int64_t> sizes = like.sizes().vec();
  sizes.at(0) = rows;
  return at::empty(sizes, like.options());
}

}  // namespace

Group::Group(std::shared_ptr<c10d::Backend> backend, Timeout timeout)
    : backend_(std::move(backend)),
      timeout_(std::move(timeout)),
      rank_(backend_->getRank()),
      size_(backend_->getSize()) {}

std::function<void()> Group::start_all_sum(const Tensor& x) const {
  if (size_ == 1) return [] {};
  std::vector<Tensor> tensors{x};
  return [work = backend_->allreduce(tensors), timeout = timeout_] { work->wait(*timeout); };
}

Tensor Group::all_sum(const Tensor& x) const {
  start_all_sum(x)();
  return x;
}

Tensor Group::all_gather(const Tensor& x) const {
  if (size_ == 1) return x;
  Tensor input = x.contiguous();
  Tensor output = empty_rows(x, x.size(0) * size_);
  backend_->_allgather_base(output, input)->wait(*timeout_);
  return output;
}

void Group::broadcast(const Tensor& x, int64_t root) const {
  if (size_ == 1) return;
  std::vector<Tensor> tensors{x};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  backend_->broadcast(tensors, options)->wait(*timeout_);
}

Tensor Group::all_to_all(const Tensor& x, std::vector<int64_t> send_rows,
                         std::vector<int64_t> receive_rows) const {
  if (size_ == 1) return x;
  RECORD_USER_SCOPE("all_to_all");  // For profilers.
  Tensor input = x.contiguous();
  Tensor output = empty_rows(x, c10::sum_integers(receive_rows));
  backend_->alltoall_base(output, input, receive_rows, send_rows)->wait(*timeout_);
  return output;
}

}  // namespace switchyard::parallel
