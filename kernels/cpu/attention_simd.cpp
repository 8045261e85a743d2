// Shares attention out to the CPU's threads.
#include <ATen/Parallel.h>

#include <numeric>
#include <span>

#include "kernels/attention_parts.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/simd_attention.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/cpu/threads.h"

namespace switchyard::kernels::attention {
namespace {

// The earliest key that each query of each row sees.
std::vector<int64_t> first_keys(X q, X k, const Documents& documents, int64_t window) {
  const int64_t queries = q.size(2);
  std::vector<int64_t> first(q.size(0) * queries);
  for (const Document& d : documents)
    std::fill_n(first.data() + d.row * queries + d.first_query, d.end_query - d.first_query,
                d.first_key);
  for (int64_t i = 0; window > 0 && i < std::ssize(first); ++i)
    first[i] = std::max(first[i], k.size(2) - queries + i % queries + 1 - window);
  return first;
}

// The dtype that the loops work in. What they cannot multiply as bfloat16 is widened.
at::ScalarType working_dtype(X q, X v, const Scoring& scoring) {
  const bool stays =
      simd::multiplies_bfloat16() && q.size(3) % 2 == 0 && v.size(3) % 2 == 0 && scoring.scale > 0;
  return stays ? q.scalar_type() : at::kFloat;
}

// The loops step from one position to the next in words of 32 bits.
Tensor in_words(X x, at::ScalarType dtype) {
  const Tensor dense = packed(x.to(dtype));
  return dense.stride(2) * dense.element_size() % 4 == 0
             ? dense
             : dense.clone(at::MemoryFormat::Contiguous);
}

Tensor empty_heads_in(at::ScalarType dtype, X like_BHSd, int64_t width) {
  return empty_heads(like_BHSd.new_empty({1}, dtype).expand(like_BHSd.sizes()), width);
}

// A task is one row and one head of keys. Too few to go round are each cut into parts.
class Tasks {
 public:
  Tasks(X q, X k, X v, X y, X log_sum, const Documents& documents, const Scoring& scoring)
      : q_(in_words(q, y.scalar_type())),
        k_(in_words(k, y.scalar_type())),
        v_(in_words(v, y.scalar_type())),
        y_(packed(y)),
        log_sum_(log_sum),
        first_keys_(first_keys(q, k, documents, scoring.window)),
        scale_(static_cast<float>(scoring.scale)),
        count_(k.size(0) * k.size(1)) {
    constexpr int64_t kFewestQueries = 64;
    const int64_t threads = at::get_num_threads();
    if (count_ < 4 * threads) {
      // Each part of a backward has gradients of its own for all keys and values.
      const int64_t most = std::min(threads / std::gcd(count_, threads), 1 + 2 * threads / count_);
      parts_ = std::clamp<int64_t>(q.size(2) / kFewestQueries, 1, most);
    }
  }

  int64_t parts() const { return parts_; }

  // The heads of `x` that belong to a task.
  simd::Heads heads(X x, int64_t task) const {
    const int64_t groups = k_.size(1);
    const int64_t head = task % groups * (x.size(1) / groups);
    const int64_t first = task / groups * x.stride(0) + head * x.stride(1);
    return {
        static_cast<std::byte*>(const_cast<void*>(x.const_data_ptr())) + first * x.element_size(),
        x.stride(2), x.stride(1)};
  }

  void run(const std::function<void(int64_t, const simd::Attention&)>& work) const {
    share_out(count_ * parts_, [&](int64_t item, int64_t) {
      const int64_t task = item / parts_;
      work(task,
           {heads(q_, task), heads(k_, task), heads(v_, task), heads(y_, task),
            heads(log_sum_, task), q_.scalar_type() == at::kBFloat16, q_.size(1) / k_.size(1),
            q_.size(2), k_.size(2), k_.size(3), v_.size(3),
            first_keys_.data() + task / k_.size(1) * q_.size(2), scale_, item % parts_, parts_});
    });
  }

 private:
  Tensor q_;
  Tensor k_;
  Tensor v_;
  Tensor y_;
  Tensor log_sum_;
  std::vector<int64_t> first_keys_;
  float scale_;
  int64_t count_;
  int64_t parts_ = 1;
};

}  // namespace

// A single query, as in generation, would leave most lanes idle.
bool has_simd_kernel(X q, X k, X v) {
  return suits_simd(q) && q.size(2) > 1 && q.numel() > 0 && v.numel() > 0 &&
         q.size(2) <= k.size(2) && k.size(2) <= INT32_MAX && q.size(1) % k.size(1) == 0;
}

Attended attend_with_simd(X q, X k, X v, const Documents& documents, const Scoring& scoring) {
  const Tensor y = empty_heads_in(working_dtype(q, v, scoring), q, v.size(3));
  const Tensor log_sum = empty_log_sums(q);
  Tasks(q, k, v, y, log_sum, documents, scoring).run([](int64_t, const simd::Attention& task) {
    simd::attend(task);
  });
  return {y.to(q.dtype()), log_sum};
}

Gradients differentiate_with_simd(X grad, X q, X k, X v, X y, X log_sum, const Documents& documents,
                                  const Scoring& scoring) {
  const at::ScalarType dtype = working_dtype(q, v, scoring);
  const Tasks tasks(q, k, v, y.to(dtype), log_sum, documents, scoring);
  const Tensor dy = packed(grad.to(dtype));
  const Tensor dq = empty_heads_in(dtype, q, q.size(3));
  std::vector<std::pair<Tensor, Tensor>> of_parts(tasks.parts());
  for (auto& part : of_parts)
    part = {empty_heads_in(at::kFloat, k, k.size(3)), empty_heads_in(at::kFloat, v, v.size(3))};
  tasks.run([&](int64_t index, const simd::Attention& task) {
    const auto& [dk, dv] = of_parts[task.part];
    simd::differentiate(task, {tasks.heads(dy, index), tasks.heads(dq, index),
                               tasks.heads(dk, index), tasks.heads(dv, index)});
  });
  const auto& [dk, dv] = of_parts[0];
  for (const auto& [more_dk, more_dv] : std::span(of_parts).subspan(1)) {
    dk.add_(more_dk);
    dv.add_(more_dv);
  }
  return {dq.to(q.dtype()), dk.to(k.dtype()), dv.to(v.dtype())};
}

}  // namespace switchyard::kernels::attention
