#include "kernels/packed_matmul.h"

#include <ATen/Parallel.h>

#include <atomic>

#include "kernels/cpu/simd_dtypes.h"
#include "kernels/cpu/simd_packed.h"

namespace switchyard::kernels {
namespace {

using simd::kPanel;

constexpr int64_t kPackedWorkPerThread = 1 << 18;  // Multiply-adds.

Tensor in_panels(const Tensor& x_NC) {
  const int64_t padding = at::divup(x_NC.size(0), kPanel) * kPanel - x_NC.size(0);
  return at::constant_pad_nd(x_NC, {0, 0, 0, padding}).unflatten(0, {-1, kPanel}).mT().contiguous();
}

Tensor narrowest(const Tensor& scales) {
  const Tensor halves = scales.to(at::kHalf);
  const Tensor floats = scales.to(at::kFloat);
  return halves.to(at::kFloat).equal(floats) ? halves : floats;
}

simd::Panels panels_of(const PackedMatrix& w) {
  const void* scales = w.scales_PCL.const_data_ptr();
  const bool are_halves = w.scales_PCL.scalar_type() == at::kHalf;
  return {.words = reinterpret_cast<const uint32_t*>(w.words_PWL.const_data_ptr<int32_t>()),
          .half_scales = are_halves ? static_cast<const uint16_t*>(scales) : nullptr,
          .scales = are_halves ? nullptr : static_cast<const float*>(scales),
          .zeros = w.zeros_PCL.defined() ? w.zeros_PCL.const_data_ptr<uint8_t>() : nullptr,
          .bits = w.bits,
          .group_size = w.group_size,
          .inputs = w.inputs,
          .outputs = w.outputs};
}

void check_product(const PackedProduct& product) {
  const auto& [x, w, y] = product;
  TORCH_CHECK(x.dim() == 2 && x.size(1) == w->inputs && y.sizes().equals({x.size(0), w->outputs}) &&
                  y.is_contiguous() && x.dtype() == y.dtype() && x.device() == y.device() &&
                  x.device() == w->words_PWL.device(),
              "cannot multiply ", x.toString(), x.sizes(), " by a packed [", w->outputs, ", ",
              w->inputs, "] on ", w->words_PWL.device(), " into ", y.toString(), y.sizes());
  TORCH_CHECK(!x.requires_grad() || !at::GradMode::is_enabled(),
              "a product with packed weights has no derivative; load the model as floats");
}

// Some columns of a product.
struct Task {
  const float* x;
  int64_t rows;
  simd::Panels w;
  float* y;
  int64_t y_stride;

  int64_t work() const { return rows * w.outputs * w.inputs; }
};

// By columns alone, so that no weight is decoded twice.
void split(const Task& whole, int64_t limit, std::vector<Task>& tasks) {
  const int64_t parts = at::divup(whole.work(), limit);
  const int64_t width = at::divup(whole.w.outputs, parts * kPanel) * kPanel;
  for (int64_t j = 0; j < whole.w.outputs; j += width)
    tasks.push_back({whole.x, whole.rows, whole.w.part(j, width), whole.y + j, whole.y_stride});
}

// Threads draw tasks from one queue, largest first, which evens out skewed expert loads.
void run_all(const std::vector<Task>& wholes) {
  int64_t total = 0;
  for (const Task& whole : wholes) total += whole.work();
  const int64_t threads =
      std::clamp<int64_t>(total / kPackedWorkPerThread, 1, at::get_num_threads());

  std::vector<Task> tasks;
  for (const Task& whole : wholes)
    split(whole, threads == 1 ? total : total / (2 * threads), tasks);
  std::ranges::stable_sort(tasks, std::greater(), &Task::work);
  std::atomic<size_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (size_t i = next++; i < tasks.size(); i = next++) {
      const auto& [x, rows, w, y, y_stride] = tasks[i];
      simd::multiply_packed(x, rows, w, y, y_stride);
    }
  });
}

Tensor unpack_codes(const PackedMatrix& w) {
  const Tensor start_K = at::arange(w.inputs, w.words_PWL.options().dtype(at::kLong)) * w.bits;
  const auto word_with = [&](const Tensor& bit_K) {
    return w.words_PWL.index_select(1, bit_K.floor_divide(32));
  };
  const Tensor shift_K1 = (start_K % 32).to(at::kInt).unsqueeze(1);
  const Tensor in_first_K1 = (32 - shift_K1).clamp_max(w.bits);
  Tensor codes_PKL = word_with(start_K).bitwise_right_shift_(shift_K1).bitwise_and_(
      at::bitwise_left_shift(1, in_first_K1) - 1);
  if (32 % w.bits == 0) return codes_PKL;
  const Tensor rest_PKL = word_with(start_K + (w.bits - 1)).bitwise_left_shift_(in_first_K1);
  return codes_PKL.bitwise_or_(rest_PKL).bitwise_and_((1 << w.bits) - 1);
}

}  // namespace

PackedMatrix::PackedMatrix(const Rows& rows, at::Device device)
    : bits(rows.bits),
      group_size(rows.group_size),
      inputs(rows.inputs),
      outputs(rows.words_NW.size(0)) {
  TORCH_CHECK((bits == 2 || bits == 3 || bits == 4 || bits == 8) && group_size > 0 && inputs > 0 &&
                  outputs > 0,
              "cannot pack [", outputs, ", ", inputs, "] at ", bits, " bits in groups of ",
              group_size);
  const auto arrange = [&](const Tensor& x, int64_t columns) {
    TORCH_CHECK(x.sizes().equals({outputs, columns}), "a packed matrix needs [", outputs, ", ",
                columns, "] in place of ", x.dtype(), x.sizes());
    return in_panels(x).to(device);
  };
  const int64_t groups = at::divup(inputs, group_size);
  words_PWL = arrange(rows.words_NW, at::divup(inputs * bits, 32));
  scales_PCL = arrange(narrowest(rows.scales_NC), groups);
  if (rows.zeros_NC.defined()) zeros_PCL = arrange(rows.zeros_NC, groups);
}

int64_t PackedMatrix::bytes() const {
  return words_PWL.nbytes() + scales_PCL.nbytes() + (zeros_PCL.defined() ? zeros_PCL.nbytes() : 0);
}

void multiply_packed(std::span<const PackedProduct> products) {
  std::vector<Tensor> inputs;
  std::vector<Task> tasks;
  for (const PackedProduct& product : products) {
    const auto& [x, w, y] = product;
    if (!is_cpu_float32(x)) {
      reference::multiply_packed({&product, 1});
      continue;
    }
    check_product(product);
    if (x.size(0) == 0) continue;
    tasks.push_back({inputs.emplace_back(x.contiguous()).const_data_ptr<float>(), x.size(0),
                     panels_of(*w), y.data_ptr<float>(), w->outputs});
  }
  run_all(tasks);
}

Tensor expand_packed(const PackedMatrix& w) {
  if (!w.words_PWL.is_cpu()) return reference::expand_packed(w);
  const int64_t count = w.words_PWL.size(0);
  const Tensor w_KN = at::empty({w.inputs, count * kPanel}, at::kFloat);
  const simd::Panels panels = panels_of(w);
  auto* to = w_KN.data_ptr<float>();
  at::parallel_for(0, count, kPackedWorkPerThread / kPanel / w.inputs,
                   [&](int64_t first, int64_t end) {
                     simd::expand_packed(panels.part(first * kPanel, (end - first) * kPanel),
                                         to + first * kPanel, count * kPanel);
                   });
  return w_KN.t().narrow(0, 0, w.outputs);
}

void reference::multiply_packed(std::span<const PackedProduct> products) {
  for (const PackedProduct& product : products) {
    check_product(product);
    const auto& [x, w, y] = product;
    y.copy_(at::mm(x, reference::expand_packed(*w).to(x.scalar_type()).t()));
  }
}

Tensor reference::expand_packed(const PackedMatrix& w) {
  const Tensor group_K =
      at::arange(w.inputs, w.words_PWL.options().dtype(at::kLong)).floor_divide(w.group_size);
  const Tensor w_PKL = unpack_codes(w).to(at::kFloat);
  if (w.zeros_PCL.defined()) {
    w_PKL.sub_(w.zeros_PCL.index_select(1, group_K));
  } else {
    w_PKL.sub_(1 << (w.bits - 1));
  }
  w_PKL.mul_(w.scales_PCL.index_select(1, group_K));
  return w_PKL.mT().flatten(0, 1).narrow(0, 0, w.outputs);
}

}  // namespace switchyard::kernels
