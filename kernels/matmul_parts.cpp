#include "kernels/matmul_parts.h"

#include "kernels/cpu/simd_dtypes.h"
#include "kernels/cpu/threads.h"

namespace switchyard::kernels {
namespace {

constexpr int64_t kWorkPerThread = 1 << 18;

// Packing b costs about as much as multiplying some more rows by it.
int64_t work_of(const simd::Product& p) {
  return p.m == 0 ? 0 : (p.m + 16) * p.n * std::max<int64_t>(p.k, 1);
}

// Cuts off about the first `share` of a product. Never along k: that would reorder the sums.
std::optional<simd::Product> cut_off(simd::Product& p, double share) {
  if (work_of(p) == 0) return std::nullopt;  // A share of nothing is not a number.
  const bool by_rows = p.m >= p.n;
  const int64_t side = by_rows ? p.m : p.n;
  const int64_t unit = by_rows ? 6 : 64;  // Whole tiles.
  const int64_t size =
      std::llround(share * static_cast<double>(side) / static_cast<double>(unit)) * unit;
  if (size == 0 || size >= side) return std::nullopt;
  simd::Product first = p;
  (by_rows ? first.m : first.n) = size;
  const int64_t rows = by_rows ? size : 0;
  const int64_t columns = size - rows;
  p = {p.a.from(rows, 0),
       p.b.from(0, columns),
       p.c.from(rows, columns),
       p.m - rows,
       p.n - columns,
       p.k,
       p.adds};
  return first;
}

template <typename Matrix>
Matrix matrix_at(const Tensor& tensor, int64_t index, int64_t row_stride, int64_t column_stride) {
  const int64_t first = index * tensor.stride(0);
  if (tensor.scalar_type() == at::kBFloat16)
    return {tensor.data_ptr<c10::BFloat16>() + first, row_stride, column_stride};
  return {tensor.data_ptr<float>() + first, row_stride, column_stride};
}

}  // namespace

void check_grouped_mm(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  TORCH_CHECK(x.dim() == 2 && w.dim() == 3 && offsets.dim() == 1 &&
                  x.sym_size(1) == w.sym_size(1) && w.sym_size(0) == offsets.sym_size(0) &&
                  x.scalar_type() == w.scalar_type(),
              "grouped_mm cannot multiply ", x.dtype(), x.sym_sizes(), " by ", w.dtype(),
              w.sym_sizes(), " with offsets ", offsets.sym_sizes());
}

std::vector<int64_t> group_bounds(const Tensor& offsets, int64_t rows) {
  TORCH_CHECK(offsets.scalar_type() == at::kInt, "offsets must be int32, not ", offsets.dtype());
  const Tensor host = offsets.cpu().contiguous();
  std::vector<int64_t> bounds{0};
  bounds.insert(bounds.end(), host.const_data_ptr<int32_t>(),
                host.const_data_ptr<int32_t>() + host.numel());
  TORCH_CHECK(std::ranges::is_sorted(bounds) && bounds.back() <= rows,
              "offsets must rise from 0 to at most ", rows, ", not ", at::IntArrayRef(bounds));
  return bounds;
}

std::vector<int64_t> checked_rows(const Tensor& index, int64_t limit) {
  const Tensor dense = index.contiguous();
  std::vector<int64_t> rows(dense.const_data_ptr<int64_t>(),
                            dense.const_data_ptr<int64_t>() + dense.numel());
  for (const int64_t row : rows) {
    TORCH_CHECK_INDEX(row >= 0 && row < limit, "row ", row, " is not among the ", limit, " rows");
  }
  return rows;
}

simd::Matrix matrix_of(const Tensor& tensor, int64_t index) {
  return matrix_at<simd::Matrix>(tensor, index, tensor.stride(-2), tensor.stride(-1));
}

simd::ResultMatrix result_matrix(const Tensor& tensor, int64_t index) {
  return matrix_at<simd::ResultMatrix>(tensor, index, tensor.size(-1), 1);
}

// Each thread gets a run of equal work, however skewed the experts' loads are: a product that
// straddles two runs is cut in two.
void multiply_all(const std::vector<simd::Product>& products) {
  int64_t total = 0;
  for (const simd::Product& product : products) total += work_of(product);
  const int64_t threads = std::clamp<int64_t>(total / kWorkPerThread, 1, at::get_num_threads());

  std::vector<simd::Product> pieces;
  std::vector<int64_t> ends;
  int64_t done = 0;
  for (simd::Product product : products) {
    const int64_t end = done + work_of(product);
    for (int64_t border; (border = total / threads * (std::ssize(ends) + 1)) < end &&
                         std::ssize(ends) + 1 < threads;) {
      const double share = static_cast<double>(std::max<int64_t>(border - done, 0)) /
                           static_cast<double>(end - done);
      if (const auto first = cut_off(product, share)) {
        pieces.push_back(*first);
        done = border;
      } else if (share > 0.5) {
        break;
      }
      ends.push_back(std::ssize(pieces));
    }
    if (work_of(product) > 0) pieces.push_back(product);
    done = end;
  }
  ends.push_back(std::ssize(pieces));
  share_out(ends, [&](int64_t i, int64_t next) {
    simd::multiply(pieces[i], next < std::ssize(pieces) ? &pieces[next] : nullptr);
  });
}

void multiply_groups(const Tensor& y_RN, const simd::Matrix& x, const Tensor& w_EKN,
                     const Tensor& offsets_E) {
  const std::vector<int64_t> bounds = group_bounds(offsets_E, y_RN.size(0));
  const simd::ResultMatrix y = result_matrix(y_RN);
  std::vector<simd::Product> products;
  products.reserve(w_EKN.size(0));
  for (int64_t e = 0; e < w_EKN.size(0); ++e) {
    products.push_back({x.from(bounds[e], 0), matrix_of(w_EKN, e), y.from(bounds[e], 0),
                        bounds[e + 1] - bounds[e], y_RN.size(1), w_EKN.size(1)});
  }
  multiply_all(products);
  std::fill(y.at(bounds.back(), 0), y.data + y_RN.nbytes(), std::byte{0});
}

void multiply_outers(const Tensor& c_EMN, bool adds, const simd::Matrix& a, const simd::Matrix& b,
                     int64_t rows, const Tensor& offsets_E) {
  const std::vector<int64_t> bounds = group_bounds(offsets_E, rows);
  std::vector<simd::Product> products;
  products.reserve(c_EMN.size(0));
  for (int64_t e = 0; e < c_EMN.size(0); ++e) {
    products.push_back({a.from(bounds[e], 0).t(), b.from(bounds[e], 0), result_matrix(c_EMN, e),
                        c_EMN.size(1), c_EMN.size(2), bounds[e + 1] - bounds[e], adds});
  }
  multiply_all(products);
}

bool suits_simd_result(const Tensor& out, at::IntArrayRef sizes) {
  TORCH_CHECK(out.sizes() == sizes, "a result of ", sizes, " cannot go into ", out.sizes());
  return suits_simd(out) && out.is_contiguous();
}

void put_into(const Tensor& out, bool adds, const Tensor& result) {
  adds ? out.add_(result) : out.copy_(result);
}

}  // namespace switchyard::kernels
