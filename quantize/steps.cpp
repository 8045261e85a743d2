#include "quantize/steps.h"

namespace switchyard::quantize {

int64_t Steps::from_first_rank(int64_t value) const {
  const Tensor shared = at::full({1}, value, at::kLong);
  world_.all().broadcast(shared, 0);
  return shared.item<int64_t>();
}

std::optional<Json> Steps::find(const std::string& name) {
  std::optional<Json> report;
  world_.together([&] {
    if (task_ != nullptr) report = store_.open(name);
  });
  if (from_first_rank(report.has_value()) == 0) return std::nullopt;
  TORCH_CHECK(report || task_ == nullptr, "this rank does not see the step ", name,
              ", which the first has saved; the same command goes on from it");
  return report.value_or(Json());
}

Json Steps::run(const std::string& name, const std::function<Outcome()>& work) {
  Outcome outcome = task_ != nullptr ? work() : Outcome();
  world_.together([&] {
    if (task_ == nullptr) return;
    if (task_->ranks.rank() > 0) keep_own_experts(outcome);
    store_.write(name, task_->ranks.rank(), outcome);
  });
  world_.together([&] {
    if (world_.rank() == 0) store_.finish(name, task_->ranks.size(), outcome.report);
  });
  return find(name).value_or(Json());
}

WeightReader Steps::rounded() const {
  return [this](const FileTensor& tensor) {
    return task_->layout.schemes.contains(tensor.name)
               ? store_.quantized(task_->layout, tensor).dequantize()
               : task_->floats(tensor);
  };
}

void Steps::keep_own_experts(Outcome& outcome) const {
  const auto is_the_first_ranks = [&](const auto& entry) {
    return !task_->shares_experts() || entry.first.find(".experts.") == std::string::npos;
  };
  std::erase_if(outcome.weights, is_the_first_ranks);
  std::erase_if(outcome.state, is_the_first_ranks);
}

}  // namespace switchyard::quantize
