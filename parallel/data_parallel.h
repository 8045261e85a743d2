#pragma once

#include <deque>

#include "nn/flat_buffer.h"
#include "parallel/mesh.h"

namespace switchyard::parallel {

// Moves a model's parameters into flat buffers: per block one for its experts and one for the
// rest, and one for each run of parameters between blocks. The values are not kept.
std::vector<nn::FlatBuffer> allocate_flat_buffers(nn::Module& model,
                                                  const at::TensorOptions& options);

// Sums gradients over the ranks that hold the same weights. It never averages: the loss is
// already divided by the global token count, which is also right for experts on any layout.
class GradientReducer {
 public:
  // Makes the parameters trainable. The buffers must outlive this.
  GradientReducer(std::vector<nn::FlatBuffer>& buffers, const Mesh& mesh);
  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;
  ~GradientReducer();

  void zero();
  // Says that the next backward is the step's last. Each buffer's sum then starts as soon as its
  // gradients are complete.
  void expect_last_backward();
  void finish();

  // This rank's part of the squared global norm: each weight counts on exactly one rank.
  Tensor squared_norm_share() const;

 private:
  struct Bucket {
    nn::FlatBuffer* buffer;
    Group replicas;
    size_t pending = 0;
    std::function<void()> wait;
  };

  void start_complete_buckets();

  std::deque<Bucket> buckets_;  // In the order that a backward completes them.
  size_t started_ = 0;
};

}  // namespace switchyard::parallel
