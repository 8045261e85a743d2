#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

inline constexpr int64_t kMostConvTaps = 8;

// silu(y), where each channel of y is its own convolution over the last K positions of x, the last
// tap being the position itself. If `positions_BS` is defined, it sees nothing before the start of
// its document. They count from that start, and are int64 and on the host. Sums are float32, and
// the backward pass saves only x.
Tensor causal_conv_silu(const Tensor& x_BSC, const Tensor& w_CK, const Tensor& positions_BS = {});

namespace reference {
Tensor causal_conv_silu(const Tensor& x_BSC, const Tensor& w_CK, const Tensor& positions_BS = {});
}

}  // namespace switchyard::kernels
