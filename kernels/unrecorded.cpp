#include "kernels/unrecorded.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/cpu/simd_rows.h"

namespace switchyard::kernels::unrecorded {
namespace {

constexpr int64_t kFloatsPerThread = 1 << 15;
constexpr int64_t kKeysPerRun = 32;

const float* floats_of(const Tensor& x) { return x.const_data_ptr<float>(); }

// A new tensor, in which fill(y, first, end) writes runs of rows of `width`.
template <typename Fill>
Tensor fill_rows(at::IntArrayRef sizes, int64_t width, const Fill& fill) {
  Tensor result = at::detail::empty_cpu(sizes, at::kFloat);
  if (result.numel() == 0) return result;
  auto* y = result.data_ptr<float>();
  at::parallel_for(0, result.numel() / width, 1 + kFloatsPerThread / width,
                   [&](int64_t first, int64_t end) { fill(y, first, end); });
  return result;
}

void prefetch_share(const simd::StridedRows& rows, int64_t share, int64_t shares) {
  constexpr int64_t kLineFloats = 16;
  for (int64_t r = share; r < rows.count; r += shares) {
    for (int64_t i = 0; i < rows.width; i += kLineFloats)
      __builtin_prefetch(rows.data + r * rows.stride + i);
  }
}

// One tensor of the cache, as runs of positions.
class CachedRuns {
 public:
  explicit CachedRuns(const Tensor& x_BNGd)
      : data_(floats_of(x_BNGd)), sizes_(x_BNGd.sizes()), strides_(x_BNGd.strides()) {}

  simd::StridedRows at(int64_t row, int64_t run, int64_t group) const {
    const int64_t first = run * kKeysPerRun;
    return {data_ + row * strides_[0] + first * strides_[1] + group * strides_[2], strides_[1],
            std::min(kKeysPerRun, sizes_[1] - first), sizes_[3]};
  }

 private:
  const float* data_;
  at::IntArrayRef sizes_;
  at::IntArrayRef strides_;
};

// Each head's attention to each run of keys by itself, as [B, H, runs, e], and the log of each
// softmax's sum, as [B, H, runs + 1]. The runs do not depend on the threads, so no result does.
struct PartialAttention {
  PartialAttention(const Tensor& q, const Tensor& k, const Tensor& v, float scale)
      : runs(at::divup(k.size(1), kKeysPerRun)),
        values(q.size(0) * q.size(2) * runs * v.size(3)),
        log_sums(q.size(0) * q.size(2) * (runs + 1)) {
    const int64_t groups = k.size(2);
    const int64_t per_group = q.size(2) / groups;
    const float* queries = floats_of(q);
    const CachedRuns all_keys(k);
    const CachedRuns all_values(v);
    // A task is one run of one group.
    const auto rows_of = [&](const CachedRuns& all, int64_t task) {
      return all.at(task / groups / runs, task / groups % runs, task % groups);
    };
    const int64_t grain = kFloatsPerThread / (kKeysPerRun * per_group * q.size(3));
    at::parallel_for(0, q.size(0) * runs * groups, grain, [&](int64_t first, int64_t end) {
      for (int64_t task = first; task < end; ++task) {
        const simd::StridedRows keys = rows_of(all_keys, task);
        const simd::StridedRows mixed = rows_of(all_values, task);
        const int64_t next = std::min(task + 1, end - 1);
        const int64_t run = task / groups % runs;
        int64_t head = (task / groups / runs * groups + task % groups) * per_group;
        for (int64_t i = 0; i < per_group; ++i, ++head) {
          std::array<float, kKeysPerRun> weights{};
          prefetch_share(rows_of(all_keys, next), i, per_group);
          simd::dot_rows(keys, queries + head * keys.width, scale, weights.data());
          prefetch_share(rows_of(all_values, next), i, per_group);
          log_sums[head * (runs + 1) + run] = simd::to_softmax(weights.data(), keys.count);
          simd::mix_rows(mixed, weights.data(), &values[(head * runs + run) * mixed.width]);
        }
      }
    });
  }

  int64_t runs;
  std::vector<float> values;
  std::vector<float> log_sums;
};

}  // namespace

bool suits(std::initializer_list<std::reference_wrapper<const Tensor>> tensors) {
  if (!c10::InferenceMode::is_enabled()) return false;
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return (included - c10::default_included_set).empty() &&
         std::ranges::all_of(tensors, [](const Tensor& x) {
           return x.key_set().has(c10::DispatchKey::CPU) && is_cpu_float32(x) && x.is_contiguous();
         });
}

Tensor rms_norm(const Tensor& x, const Tensor& gain_D, double eps) {
  const int64_t width = x.size(-1);
  TORCH_CHECK(gain_D.sizes().equals({width}), "a norm of ", gain_D.sizes(), " cannot take ",
              x.sizes());
  return fill_rows(x.sizes(), width, [&](float* y, int64_t first, int64_t end) {
    for (int64_t i = first * width; i < end * width; i += width)
      simd::rms_norm(floats_of(x) + i, floats_of(gain_D), static_cast<float>(eps), y + i, width);
  });
}

Tensor rotate(const Tensor& x_BSHd, const Tensor& cos_P, const Tensor& sin_P) {
  const int64_t half = cos_P.size(-1);
  const int64_t positions = cos_P.numel() / half;
  TORCH_CHECK(x_BSHd.dim() == 4 && x_BSHd.size(3) == 2 * half &&
                  sin_P.numel() == 2 * cos_P.numel() &&
                  (positions == x_BSHd.size(1) || positions == x_BSHd.size(0) * x_BSHd.size(1)),
              "cannot rotate ", x_BSHd.sizes(), " by ", cos_P.sizes(), " and ", sin_P.sizes());
  const int64_t heads = x_BSHd.size(2);
  const int64_t width = heads * 2 * half;
  return fill_rows(x_BSHd.sizes(), width, [&](float* y, int64_t first, int64_t end) {
    for (int64_t t = first; t < end; ++t) {
      simd::rotate(floats_of(x_BSHd) + t * width, floats_of(cos_P) + t % positions * half,
                   floats_of(sin_P) + t % positions * 2 * half, y + t * width, heads, half);
    }
  });
}

Tensor add_scaled(const Tensor& a, const Tensor& b, double scale) {
  TORCH_CHECK(a.sizes() == b.sizes(), "cannot add ", b.sizes(), " to ", a.sizes());
  return fill_rows(a.sizes(), 1, [&](float* y, int64_t first, int64_t end) {
    simd::add_scaled(floats_of(a) + first, floats_of(b) + first, static_cast<float>(scale),
                     y + first, end - first);
  });
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  if (!suits({gate, up}) || gate.sizes() != up.sizes()) return at::silu(gate) * up;
  return fill_rows(gate.sizes(), 1, [&](float* y, int64_t first, int64_t end) {
    simd::swiglu(floats_of(gate) + first, floats_of(up) + first, y + first, end - first);
  });
}

Tensor log_sum_exp(const Tensor& x_TV) {
  TORCH_CHECK(x_TV.dim() == 2 && x_TV.size(1) > 0, x_TV.sizes(), " has no rows to sum");
  const int64_t width = x_TV.size(1);
  Tensor result = at::detail::empty_cpu({x_TV.size(0)}, at::kFloat);
  auto* y = result.data_ptr<float>();
  at::parallel_for(0, x_TV.size(0), 1 + kFloatsPerThread / width, [&](int64_t first, int64_t end) {
    std::vector<float> row(width);
    for (int64_t t = first; t < end; ++t) {
      std::copy_n(floats_of(x_TV) + t * width, width, row.begin());
      y[t] = simd::to_softmax(row.data(), width);
    }
  });
  return result;
}

Tensor attend(const Tensor& q_B1Hd, const Tensor& k_BNGd, const Tensor& v_BNGe, double scale,
              const Tensor& sinks_H) {
  const auto has_dense_heads = [](const Tensor& x) {
    return x.dim() == 4 && x.numel() > 0 && is_cpu_float32(x) && x.stride(3) == 1;
  };
  TORCH_CHECK(has_dense_heads(q_B1Hd) && has_dense_heads(k_BNGd) && has_dense_heads(v_BNGe) &&
                  q_B1Hd.sizes().equals({k_BNGd.size(0), 1, q_B1Hd.size(2), k_BNGd.size(3)}) &&
                  k_BNGd.sizes().slice(0, 3) == v_BNGe.sizes().slice(0, 3) &&
                  q_B1Hd.size(2) % k_BNGd.size(2) == 0 &&
                  (!sinks_H.defined() || sinks_H.sizes().equals({q_B1Hd.size(2)})),
              "attention cannot pair the query ", q_B1Hd.sizes(), " with keys of ",
              k_BNGd.toString(), k_BNGd.sizes(), " and values of ", v_BNGe.toString(),
              v_BNGe.sizes());
  PartialAttention parts(q_B1Hd, k_BNGd, v_BNGe, static_cast<float>(scale));
  const int64_t heads = q_B1Hd.size(2);
  const int64_t width = v_BNGe.size(3);
  const int64_t runs = parts.runs;
  // A softmax over the runs weighs them. A sink is one more run, whose value is zero.
  return fill_rows({q_B1Hd.size(0), 1, heads * width}, width,
                   [&](float* y, int64_t first, int64_t end) {
                     for (int64_t head = first; head < end; ++head) {
                       float* weights = &parts.log_sums[head * (runs + 1)];
                       if (sinks_H.defined())
                         weights[runs] = floats_of(sinks_H)[head % heads * sinks_H.stride(0)];
                       simd::to_softmax(weights, sinks_H.defined() ? runs + 1 : runs);
                       simd::mix_rows({&parts.values[head * runs * width], width, runs, width},
                                      weights, y + head * width);
                     }
                   });
}

std::optional<int64_t> find_largest(const Tensor& x_V) {
  const Tensor host_V = x_V.to(at::kCPU, at::kFloat).contiguous();
  const int64_t index = simd::find_largest(floats_of(host_V), host_V.numel());
  return index < 0 ? std::nullopt : std::optional(index);
}

}  // namespace switchyard::kernels::unrecorded
