#include "nn/gradient_home.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>
#include <unordered_map>

namespace switchyard::nn {
namespace {

using at::Tensor;

struct Registry {
  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl*, const GradientHome*> homes;
};

Registry& registry() {
  static auto* const instance = new Registry;  // A static model may outlive any destructor.
  return *instance;
}

bool fills_every_grad() {
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && wanted->empty();
}

}  // namespace

GradientHome::GradientHome(Tensor parameter, Tensor memory)
    : parameter_(std::move(parameter)), memory_(std::move(memory)) {
  const std::scoped_lock lock(registry().mutex);
  registry().homes[parameter_.unsafeGetTensorImpl()] = this;
}

GradientHome::~GradientHome() {
  const std::scoped_lock lock(registry().mutex);
  registry().homes.erase(parameter_.unsafeGetTensorImpl());
}

void GradientHome::settle() const {
  const Tensor gradient = std::exchange(parameter_.mutable_grad(), memory_);
  if (gradient.is_same(memory_)) return;
  gradient.defined() ? memory_.copy_(gradient) : memory_.zero_();
}

Tensor GradientHome::find(const Tensor& parameter) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().homes.find(parameter.unsafeGetTensorImpl());
  if (found == registry().homes.end() || !fills_every_grad() ||
      !torch::autograd::impl::hooks(parameter).empty() ||
      torch::autograd::impl::post_acc_grad_hooks(parameter)) {
    return {};
  }
  const Tensor& memory = found->second->memory_;
  return !parameter.grad().defined() || parameter.grad().is_same(memory) ? memory : Tensor();
}

}  // namespace switchyard::nn
