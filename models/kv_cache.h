// What generation keeps of the positions so far, so that it computes each only once.
#pragma once

#include <ATen/ATen.h>

#include "models/config.h"

namespace switchyard::models {

// One tensor, [B, positions, ...], which grows at its end.
class History {
 public:
  // Returns `x_BS` after the earlier positions that it sees through `window`, 0 being all.
  at::Tensor append(const at::Tensor& x_BS, int64_t window);

 private:
  at::Tensor buffer_;
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

struct LayerCache {
  History keys;  // Or whatever the layer makes its keys and values from.
  History values;
};

struct KvCache {
  explicit KvCache(const ModelConfig& config) : layers(config.num_layers) {}

  std::vector<LayerCache> layers;
  int64_t length = 0;
};

}  // namespace switchyard::models
