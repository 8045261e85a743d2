// Matmuls that mix bfloat16 and float32, on the tensor cores. Those multiply bfloat16 exactly and
// add in float32. A float32 number is the sum of three bfloat16 ones, so a float32 operand is split
// into its terms, and the other operand needs no float32 copy.
#include "kernels/gpu/on_gpu.h"

namespace switchyard::kernels {
namespace {

constexpr const char* kMixedMatmulSource = R"cpp(
  struct Terms {
    int at[3];
  };

  // out[row, slot, column] is term number terms.at[slot] of x[row, column], the largest being 0.
  KERNEL split_floats(BFloat16* out, const float* x, i64 rows, i64 columns, i64 row_stride,
                      i64 column_stride, Terms terms) {
    const i64 row = thread_index() / columns, column = thread_index() % columns;
    if (row >= rows) return;
    float rest = x[row * row_stride + column * column_stride];
    for (int term = 0; term < 3; ++term) {
      BFloat16 rounded;
      store(rounded, rest);
      rest -= load(rounded);
      for (int slot = 0; slot < 3; ++slot) {
        if (terms.at[slot] == term) out[(row * 3 + slot) * columns + column] = rounded;
      }
    }
  }
)cpp";

// [M, N] to [M, 3 N].
Tensor split_floats(const Tensor& x_MN, std::array<int, 3> terms) {
  static GpuKernel kernel("split_floats", kMixedMatmulSource);
  Tensor out = x_MN.new_empty({x_MN.size(0), 3 * x_MN.size(1)}, at::kBFloat16);
  kernel(x_MN, (x_MN.numel() + kBlockThreads - 1) / kBlockThreads, out, x_MN, x_MN.size(0),
         x_MN.size(1), x_MN.stride(0), x_MN.stride(1), terms);
  return out;
}

bool is_float32(const Tensor& x) { return x.scalar_type() == at::kFloat; }

}  // namespace

bool on_gpu::has_mixed_mm(const Tensor& out_MN, const Tensor& a_MK, const Tensor& b_KN) {
  const std::array dtypes{out_MN.scalar_type(), a_MK.scalar_type(), b_KN.scalar_type()};
  const auto narrow = std::ranges::count(dtypes, at::kBFloat16);
  const Gpu* gpu = find_gpu(out_MN.device());
  // With one float32 operand the result is formed three times, which must cost less than a float32
  // copy of the other operand would.
  const bool splits_one = is_float32(a_MK) != is_float32(b_KN);
  if (splits_one && 3 * out_MN.numel() > (is_float32(a_MK) ? b_KN : a_MK).numel()) return false;
  return narrow > 0 && narrow + std::ranges::count(dtypes, at::kFloat) == 3 && gpu != nullptr &&
         gpu->info.capability >= 80 && a_MK.numel() > 0 && b_KN.numel() > 0;
}

void on_gpu::mm_into(const Tensor& out_MN, bool adds, const Tensor& a_MK, const Tensor& b_KN) {
  Tensor out = out_MN;
  if (is_float32(a_MK) && is_float32(b_KN)) {
    // The products that this leaves out are 256 times smaller than the result's rounding.
    mm_into(out, adds, split_floats(a_MK, {0, 0, 1}), split_floats(b_KN.t(), {0, 1, 0}).t());
  } else if (is_float32(a_MK)) {
    mm_into(out.t(), adds, b_KN.t(), a_MK.t());
  } else if (is_float32(b_KN)) {
    const Tensor terms_M3N = out.new_empty({out.size(0), 3, out.size(1)}, at::kFloat);
    mm_into(terms_M3N.flatten(1), false, a_MK, split_floats(b_KN, {0, 1, 2}));
    adds ? out.add_(terms_M3N.sum(1)) : out.copy_(terms_M3N.sum(1));
  } else if (is_float32(out)) {
    at::addmm_out(out, out, a_MK, b_KN, at::kFloat, /*beta=*/adds ? 1 : 0);
  } else {
    adds ? out.addmm_(a_MK, b_KN) : at::mm_out(out, a_MK, b_KN);
  }
}

}  // namespace switchyard::kernels
