#pragma once

#include <ATen/ATen.h>

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

namespace c10d {
class Backend;
}

namespace switchyard::parallel {

using at::Tensor;

// Some of a job's ranks, and the collectives between them. Every member must make the same calls
// in the same order. The default group is this process alone, and communicates nothing.
class Group {
 public:
  // How long a collective may take; zero waits for ever, asleep. Groups of one job share it.
  using Timeout = std::shared_ptr<const std::chrono::milliseconds>;

  Group() = default;
  Group(std::shared_ptr<c10d::Backend> backend, Timeout timeout);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  // Sums in place. The tensor is in use until the returned function has been called.
  [[nodiscard]] std::function<void()> start_all_sum(const Tensor& x) const;
  Tensor all_sum(const Tensor& x) const;
  // Every rank's tensor, in order, joined along dimension 0.
  Tensor all_gather(const Tensor& x) const;
  void broadcast(const Tensor& x, int64_t root) const;
  // Sends the next send_rows[r] rows to rank r, and returns those received, in order of rank.
  Tensor all_to_all(const Tensor& x, std::vector<int64_t> send_rows,
                    std::vector<int64_t> receive_rows) const;

 private:
  std::shared_ptr<c10d::Backend> backend_;
  Timeout timeout_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace switchyard::parallel
