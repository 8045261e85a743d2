// The operators' fast paths on a GPU. None makes the host wait, and each gives the same bits on
// every run, except flash attention's backward. The callers have checked the shapes.
#pragma once

#include "kernels/counting_sort.h"
#include "kernels/cpu/simd.h"
#include "kernels/gpu/gpu.h"

namespace switchyard::kernels {

using at::Tensor;

namespace on_gpu {

// These take contiguous tensors that suit the GPU kernels.
void gather_rows(const Tensor& out_RD, const Tensor& x_TD, const Tensor& index_R);
// `out_TD` has the dtype of x or is float32, as it must be if it `adds`.
void sum_rows(const Tensor& out_TD, bool adds, const Tensor& x_RD, const Tensor& index_R,
              const Tensor& inverse_TK);
void sort_choices(const SortedChoices& out, const Tensor& choice_TK, int64_t first_key);
void adamw(const simd::AdamWStep& step, const Tensor& weight, const Tensor& gradient,
           const Tensor& mean, const Tensor& variance, const Tensor& gradient_scale,
           const Tensor& rounded);
Tensor sum_of_squares(const Tensor& x);
Tensor log_sums(const Tensor& logits_TV);
void to_loss_gradient(const Tensor& logits_TV, const Tensor& log_sums_T, const Tensor& targets_T,
                      const Tensor& is_scored_T);
void to_weighted_gradient(const Tensor& logits_TV, const Tensor& log_sums_T, const Tensor& ids_T,
                          const Tensor& scales_T, const Tensor& peaks_T);

// For kernels/recurrent/causal_conv.h. `seen_T` counts the earlier tokens that each one sees, and
// `dw_NKC` has a sum for each `run` of tokens.
void convolve(const Tensor& y, const Tensor& x_TC, const Tensor& w_KC, const Tensor& seen_T);
void differentiate_convolution(const Tensor& dx, const Tensor& dw_NKC, const Tensor& dy,
                               const Tensor& x_TC, const Tensor& w_KC, const Tensor& seen_T,
                               int64_t run);

// Whether mm_into() takes these dtypes: the result or an operand must be bfloat16, and the others
// bfloat16 or float32.
bool has_mixed_mm(const Tensor& out_MN, const Tensor& a_MK, const Tensor& b_KN);
void mm_into(const Tensor& out_MN, bool adds, const Tensor& a_MK, const Tensor& b_KN);

// Whether LibTorch's grouped GEMM takes rows of `x` in `groups`, with a matrix side of `other`.
bool has_grouped_gemm(const Tensor& x, int64_t other, int64_t groups);
Tensor grouped_mm(const Tensor& x_RK, const Tensor& w_EKN, const Tensor& offsets_E);
Tensor grouped_outer(const Tensor& a_RM, const Tensor& b_RN, const Tensor& offsets_E);

}  // namespace on_gpu
}  // namespace switchyard::kernels
