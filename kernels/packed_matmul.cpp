#include "kernels/packed_matmul.h"

#include <ATen/Parallel.h>

#include <numeric>

#include "kernels/cpu/simd_dtypes.h"

namespace switchyard::kernels {
namespace {

using simd::Element;
using simd::kPanel;

constexpr int64_t kPackedWorkPerThread = 1 << 15;  // Multiply-adds.

Tensor in_panels(const Tensor& x_NC) {
  const int64_t padding = at::divup(x_NC.size(0), kPanel) * kPanel - x_NC.size(0);
  const Tensor whole_NC = padding == 0 ? x_NC : at::constant_pad_nd(x_NC, {0, 0, 0, padding});
  return whole_NC.unflatten(0, {-1, kPanel}).mT().clone(at::MemoryFormat::Contiguous);
}

// In the first of these types that holds it exactly, or else in float32.
Tensor narrowest(const Tensor& x, std::initializer_list<at::ScalarType> types) {
  if (std::ranges::count(types, x.scalar_type()) > 0) return x;
  Tensor floats = x.to(at::kFloat);
  for (const at::ScalarType type : types) {
    if (Tensor narrow = x.to(type); narrow.to(at::kFloat).equal(floats)) return narrow;
  }
  return floats;
}

simd::Panels panels_of(const PackedMatrix& w) {
  const void* scales = w.scales_PCL.defined() ? w.scales_PCL.const_data_ptr() : nullptr;
  const bool are_halves = scales != nullptr && w.scales_PCL.scalar_type() == at::kHalf;
  return {.words = static_cast<const uint32_t*>(w.words_PWL.const_data_ptr()),
          .half_scales = are_halves ? static_cast<const uint16_t*>(scales) : nullptr,
          .scales = are_halves ? nullptr : static_cast<const float*>(scales),
          .zeros = w.zeros_PCL.defined() ? w.zeros_PCL.const_data_ptr<uint8_t>() : nullptr,
          .bits = w.bits,
          .group_size = w.group_size,
          .inputs = w.inputs,
          .outputs = w.outputs,
          .element = w.element,
          .may_round_inputs = w.may_round_inputs};
}

// Returns how many rows it has.
int64_t check_product(const PackedProduct& product) {
  const auto& [x, w, y, first_row, end_row] = product;
  const int64_t rows = x.numel() / w->inputs;
  TORCH_CHECK(x.size(-1) == w->inputs && y.size(-1) == w->outputs &&
                  y.numel() == rows * w->outputs && y.is_contiguous() && x.dtype() == y.dtype() &&
                  x.device() == y.device() && x.device() == w->words_PWL.device(),
              "cannot multiply ", x.toString(), x.sizes(), " by a packed [", w->outputs, ", ",
              w->inputs, "] on ", w->words_PWL.device(), " into ", y.toString(), y.sizes());
  const int64_t end = end_row.value_or(rows);
  TORCH_CHECK(first_row >= 0 && first_row <= end && end <= rows, x.sizes(), " has no rows from ",
              first_row, " to ", end);
  TORCH_CHECK(!x.requires_grad() || !at::GradMode::is_enabled(),
              "a product with packed weights has no derivative; load the model as floats");
  return end - first_row;
}

struct Task {
  const float* x;
  int64_t rows;
  simd::Panels w;
  float* y;

  // Reading a weight from memory takes about as long as multiplying some more rows by it.
  int64_t work() const { return (rows + 3) * w.outputs * w.inputs; }

  // The share of it from `from` to `to`, which are of work(). Shares that meet leave nothing out.
  void run(int64_t from, int64_t to, int64_t threads) const {
    constexpr int64_t kRowUnit = 24;  // Whole tiles.
    // Each share would round all inputs, so many rows are split, and then each reads all weights.
    const bool by_rows = rows >= 8 * kRowUnit * threads;
    const int64_t side = by_rows ? rows : w.outputs;
    const int64_t unit = by_rows ? kRowUnit : kPanel;
    const auto place = [&](int64_t done) {
      const double units = static_cast<double>(done) / static_cast<double>(work()) *
                           static_cast<double>(at::divup(side, unit));
      return std::min<int64_t>(std::llround(units) * unit, side);
    };
    const int64_t first = place(from);
    const int64_t count = place(to) - first;
    if (count == 0) return;
    by_rows
        ? simd::multiply_panels(x + first * w.inputs, count, w, y + first * w.outputs, w.outputs)
        : simd::multiply_panels(x, rows, w.part(first, count), y + first, w.outputs);
  }
};

// Each thread gets an equal run of the work, however skewed the experts' loads are.
void run_all(std::span<const Task> tasks) {
  int64_t total = 0;
  for (const Task& task : tasks) total += task.work();
  const int64_t threads =
      std::clamp<int64_t>(total / kPackedWorkPerThread, 1, at::get_num_threads());
  at::parallel_for(0, threads, 1, [&](int64_t first_thread, int64_t end_thread) {
    int64_t from = total / threads * first_thread;
    int64_t to = end_thread == threads ? total : total / threads * end_thread;
    for (const Task& task : tasks) {
      const int64_t work = task.work();
      if (from < work && to > 0) task.run(std::max<int64_t>(from, 0), std::min(to, work), threads);
      from -= work;
      to -= work;
    }
  });
}

void round_to_codes(const Tensor& floats_NK, PackedMatrix& w) {
  constexpr int64_t kGroupSize = 64;  // Longer groups are coarser, and shorter ones are slower.
  w.group_size = std::gcd(w.inputs, kGroupSize);
  w.may_round_inputs = true;
  const int64_t count = at::divup(w.outputs, kPanel);
  w.words_PWL = at::empty({count, w.inputs / 2, kPanel}, at::kInt);
  w.words_PWL[-1].zero_();
  const Tensor scales_PCL = at::zeros({count, w.inputs / w.group_size, kPanel}, at::kFloat);
  at::parallel_for(0, count, 1, [&](int64_t first, int64_t end) {
    for (int64_t p = first; p < end; ++p) {
      const Tensor rows =
          floats_NK.slice(0, p * kPanel, (p + 1) * kPanel).to(at::kFloat).contiguous();
      simd::round_to_panel(
          rows.const_data_ptr<float>(), rows.size(0), w.inputs, w.group_size,
          static_cast<uint32_t*>(w.words_PWL.data_ptr()) + p * w.words_PWL.stride(0),
          scales_PCL.data_ptr<float>() + p * scales_PCL.stride(0));
    }
  });
  w.scales_PCL = narrowest(scales_PCL, {at::kHalf});
}

Tensor expand_floats(const PackedMatrix& w) {
  const auto as_rows = [&](const Tensor& x_PCL) {
    return x_PCL.mT().flatten(0, 1).narrow(0, 0, w.outputs);
  };
  if (w.element == Element::kBfloat16)
    return as_rows(w.words_PWL).contiguous().view(at::kBFloat16).to(at::kFloat);
  return as_rows(w.words_PWL).to(at::kFloat);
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
  if (w.bits == 16) codes_PKL.bitwise_xor_(1 << 15);  // From signed to the others' form.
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
  scales_PCL = arrange(narrowest(rows.scales_NC, {at::kHalf}), groups);
  if (rows.zeros_NC.defined()) zeros_PCL = arrange(rows.zeros_NC, groups);
}

PackedMatrix::PackedMatrix(const Tensor& floats_NK, bool may_round)
    : bits(32),
      group_size(floats_NK.size(1)),
      inputs(floats_NK.size(1)),
      outputs(floats_NK.size(0)) {
  TORCH_CHECK(floats_NK.dim() == 2 && floats_NK.numel() > 0 && floats_NK.is_cpu() &&
                  floats_NK.is_floating_point(),
              "cannot pack ", floats_NK.toString(), floats_NK.sizes());
  // Rows of 16-bit floats must fill whole words.
  Tensor narrow_NK =
      inputs % 2 == 0 ? narrowest(floats_NK, {at::kBFloat16, at::kHalf}) : floats_NK.to(at::kFloat);
  bits = 8 * narrow_NK.element_size();
  if (may_round && bits == 16 && inputs % simd::kShortestSpan == 0) {
    round_to_codes(narrow_NK, *this);
    return;
  }
  element = bits == 32                             ? Element::kFloat32
            : narrow_NK.scalar_type() == at::kHalf ? Element::kFloat16
                                                   : Element::kBfloat16;
  if (element == Element::kBfloat16)  // A copy, since a file's rows may start within a word.
    narrow_NK = narrow_NK.clone(at::MemoryFormat::Contiguous).view(at::kInt);
  words_PWL = in_panels(narrow_NK);
}

int64_t PackedMatrix::bytes() const {
  int64_t total = 0;
  for (const Tensor& part : {words_PWL, scales_PCL, zeros_PCL})
    total += part.defined() ? static_cast<int64_t>(part.nbytes()) : 0;
  return total;
}

void multiply_packed(std::span<const PackedProduct> products) {
  c10::SmallVector<Tensor, 8> inputs;
  c10::SmallVector<Task, 8> tasks;
  for (const PackedProduct& product : products) {
    const auto& [x, w, y, first_row, end_row] = product;
    if (!is_cpu_float32(x)) {
      reference::multiply_packed({&product, 1});
      continue;
    }
    const int64_t rows = check_product(product);
    if (rows == 0) continue;
    const auto* all_x = inputs.emplace_back(x.contiguous()).const_data_ptr<float>();
    tasks.push_back({all_x + first_row * w->inputs, rows, panels_of(*w),
                     y.data_ptr<float>() + first_row * w->outputs});
  }
  run_all(tasks);
}

Tensor expand_packed(const PackedMatrix& w) {
  if (!w.words_PWL.is_cpu() || w.element != Element::kCode) return reference::expand_packed(w);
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
    const int64_t rows = check_product(product);
    const auto& [x, w, y, first_row, end_row] = product;
    const Tensor x_MK = x.reshape({-1, w->inputs}).narrow(0, first_row, rows);
    y.view({-1, w->outputs})
        .narrow(0, first_row, rows)
        .copy_(at::mm(x_MK, reference::expand_packed(*w).to(x.scalar_type()).t()));
  }
}

Tensor reference::expand_packed(const PackedMatrix& w) {
  if (w.element != Element::kCode) return expand_floats(w);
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
