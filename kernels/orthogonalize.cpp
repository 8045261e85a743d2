#include "kernels/orthogonalize.h"

#include "kernels/matmul.h"

namespace switchyard::kernels {
namespace {

// A step turns each singular value s into a s + b s^3 + c s^5.
constexpr double kA = 3.4445;
constexpr double kB = -4.7750;
constexpr double kC = 2.0315;
constexpr double kLeastNorm = 1e-7;

// `a` is contiguous.
Tensor batch_product(const Tensor& a_BMK, const Tensor& b_BKN) {
  if (!a_BMK.is_cpu()) return at::bmm(a_BMK, b_BKN);
  const int64_t rows = a_BMK.size(1);
  const Tensor offsets_B = at::arange(1, a_BMK.size(0) + 1, a_BMK.options().dtype(at::kInt)) * rows;
  return grouped_mm(a_BMK.flatten(0, 1), b_BKN, offsets_B).unflatten(0, {-1, rows});
}

// beta c + alpha a b. A GPU rounds it only once.
Tensor multiply_add(const Tensor& c_BMN, const Tensor& a_BMK, const Tensor& b_BKN, double beta,
                    double alpha) {
  if (!a_BMK.is_cpu()) return at::baddbmm(c_BMN, a_BMK, b_BKN, beta, alpha);
  const Tensor y_BMN = batch_product(a_BMK, b_BKN);
  return (alpha == 1 ? y_BMN : y_BMN.mul_(alpha)).add_(c_BMN, beta);
}

}  // namespace

Tensor orthogonalize(const Tensor& x_BMN, int64_t steps) {
  if (x_BMN.size(0) == 0) return x_BMN.clone();
  // The Gram matrix is that of the shorter side.
  if (x_BMN.size(1) > x_BMN.size(2))
    return orthogonalize(x_BMN.mT().contiguous(), steps).mT().contiguous();
  const Tensor norm_B11 = at::linalg_vector_norm(x_BMN, 2, at::IntArrayRef{1, 2}, /*keepdim=*/true);
  Tensor y_BMN = (x_BMN / norm_B11.clamp_min(kLeastNorm)).contiguous();
  for (int64_t step = 0; step < steps; ++step) {
    const Tensor gram_BMM = batch_product(y_BMN, y_BMN.mT());
    y_BMN = multiply_add(y_BMN, multiply_add(gram_BMM, gram_BMM, gram_BMM, kB, kC), y_BMN, kA, 1);
  }
  return y_BMN;
}

Tensor reference::orthogonalize(const Tensor& x_MN, int64_t steps) {
  if (x_MN.size(0) > x_MN.size(1)) return reference::orthogonalize(x_MN.t(), steps).t();
  Tensor y_MN = x_MN / x_MN.norm().clamp_min(kLeastNorm);
  for (int64_t step = 0; step < steps; ++step) {
    const Tensor gram_MM = y_MN.mm(y_MN.t());
    y_MN = kA * y_MN + (kB * gram_MM + kC * gram_MM.mm(gram_MM)).mm(y_MN);
  }
  return y_MN;
}

}  // namespace switchyard::kernels
