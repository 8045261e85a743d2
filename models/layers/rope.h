// Rotary position embedding (Su et al., arXiv:2104.09864).
#pragma once

#include <ATen/ATen.h>

#include "models/config.h"

namespace switchyard::models {

using at::Tensor;

struct Rope {
  // `positions` is [S], or [B, S] if each sequence has its own; the rest then starts with B too.
  Rope(const ModelConfig& config, const Tensor& positions);

  // The frequencies of ModelConfig::window_rope follow the others.
  Tensor cos;  // [S, 1, 1, dim / 2]
  Tensor sin;  // [S, 1, 2, dim / 2], negated for the first half.
};

// Channel i pairs with channel i + d / 2, as in transformers.
Tensor rotate(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin);
// Neighbours pair. The result is in the order of rotate()'s, which attention cannot tell.
Tensor rotate_interleaved(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin);
// Either of those, on as many of the first channels as the tables have.
Tensor rotate_first(const Tensor& x_BSHd, const Tensor& cos, const Tensor& sin,
                    bool is_interleaved = false);

}  // namespace switchyard::models
