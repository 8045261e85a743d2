#include "quantize/tuning/statistics.h"

namespace switchyard::quantize {
namespace {

Tensor squares_by_input(const Tensor& x_RK) { return x_RK.to(at::kFloat).square().sum(0); }

// A CPU takes one expert at a time, so that the squares stay in its cache. A GPU takes all at once,
// so that the host need not wait for the offsets.
Tensor squares_by_expert(const Tensor& x_RK, const Tensor& offsets_L) {
  if (!x_RK.is_cpu()) {
    const Tensor expert_R =
        at::searchsorted(offsets_L, at::arange(x_RK.size(0), offsets_L.options()),
                         /*out_int32=*/false, /*right=*/true);
    return x_RK.new_zeros({offsets_L.size(0), x_RK.size(1)}, at::kFloat)
        .index_add_(0, expert_R, x_RK.to(at::kFloat).square());
  }
  const Tensor ends_L = offsets_L.to(at::kLong).contiguous();
  Tensors sums;
  int64_t start = 0;
  for (const int64_t end : std::span(ends_L.const_data_ptr<int64_t>(), ends_L.numel()))
    sums.push_back(squares_by_input(x_RK.slice(0, std::exchange(start, end), end)));
  return at::stack(sums);
}

}  // namespace

InputStatistics::InputStatistics(models::LanguageModel& model, bool finds_ranges)
    : finds_ranges_(finds_ranges) {
  model.walk([&](nn::Module& module, const std::string& path) {
    const auto hook = [this, path](const Tensors& inputs, const Tensor&) {
      observe(path + "weight", inputs);
    };
    if (auto* dense = dynamic_cast<models::Linear*>(&module)) dense->add_hook(hook);
    if (auto* grouped = dynamic_cast<models::GroupedLinear*>(&module)) grouped->add_hook(hook);
  });
}

void InputStatistics::observe(const std::string& parameter, const Tensors& inputs) {
  if (!is_watching_) return;
  const Tensor x_RK = inputs[0].flatten(0, -2);
  const Tensor sums =
      inputs.size() == 1 ? squares_by_input(x_RK) : squares_by_expert(x_RK, inputs[1]);
  Tensor& importance = gathered_.importance[parameter];
  importance = importance.defined() ? importance + sums : sums;
  if (!finds_ranges_) return;
  const Tensor largest =
      (x_RK.numel() == 0 ? at::zeros({}, x_RK.options()) : x_RK.abs().max()).to(at::kFloat);
  Tensor& range = gathered_.ranges[parameter];
  range = range.defined() ? at::maximum(range, largest) : largest;
}

InputStatistics::Gathered InputStatistics::take(const parallel::Group& ranks, bool shares_experts) {
  is_watching_ = false;
  Gathered all = std::exchange(gathered_, {});
  for (auto& [parameter, sums] : all.importance) {
    if (sums.dim() == 1 || !shares_experts) sums = ranks.all_sum(sums);
  }
  for (auto& [parameter, range] : all.ranges) range = ranks.all_gather(range.view(1)).max();
  return all;
}

}  // namespace switchyard::quantize
