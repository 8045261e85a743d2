#include "compile/tail.h"

#include "compile/lazy/recorder.h"
#include "compile/recompute/lineage.h"
#include "compile/trace/tracer.h"

namespace switchyard::compile {
namespace {

thread_local bool next_region_only_saves = false;

}  // namespace

Tail::Feeding::Feeding(bool is_recomputation) { next_region_only_saves = is_recomputation; }

Tail::Feeding::~Feeding() { next_region_only_saves = false; }

bool Tail::claim_feed() { return std::exchange(next_region_only_saves, false); }

void Tail::run(c10::function_ref<void()> work) const {
  if (run_ == Run::kWhole) return work();
  remember([&] {
    work();
    return true;
  });
}

Tensor Tail::result_of(c10::function_ref<Tensor()> work) const {
  if (run_ == Run::kWhole) return work();
  Tensor result;
  const auto [sizes, strides, options, requires_grad] = remember([&] {
    result = work();
    return std::tuple(result.sizes().vec(), result.strides().vec(), result.options(),
                      result.requires_grad());
  });
  if (run_ == Run::kForward) return result;
  return at::empty_strided(sizes, strides, options).set_requires_grad(requires_grad);
}

Tensors checkpoint_with_tail(std::function<Tensors(const Tensors&, const Tail&)> function,
                             const Tensors& inputs) {
  // Otherwise the call joins something larger, whose later code reads the results.
  const bool stands_alone = at::GradMode::is_enabled() && Recorder::current() == nullptr &&
                            Tracer::current() == nullptr &&
                            checkpoint_interest().lineage == nullptr;
  const auto with_tail = [function = std::move(function), stands_alone](const Tensors& in) {
    if (!stands_alone) return function(in, Tail());
    Tail::Run run = Tail::Run::kRecomputation;
    remember([&] { return run = Tail::Run::kForward; });
    detail::always_recompute();
    return function(in, Tail(run));
  };
  return checkpoint(with_tail, inputs);
}

}  // namespace switchyard::compile
