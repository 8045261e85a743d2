#include "compile/tail.h"

#include "compile/lazy/recorder.h"
#include "compile/recompute/lineage.h"
#include "compile/trace/tracer.h"

namespace switchyard::compile {
namespace {

thread_local bool next_region_only_saves = false;

// As remember(). The recomputation skips the writes of `work` too, so their targets get a
// fingerprint that it cannot arrive at.
template <typename Work>
auto leave_out(const Work& work) {
  constexpr Fingerprint kNotRepeated = ~Fingerprint{0};
  Lineage* lineage = checkpoint_interest().lineage;
  return remember([&] {
    const Interception watching([lineage](const OperatorCall& call) {
      for (const Tensor& target : written_by(call)) {
        if (lineage != nullptr && lineage->was_made_in_this_run(target))
          lineage->note_made(target, kNotRepeated);
      }
      call.proceed();
    });
    return work();
  });
}

}  // namespace

Tail::Feeding::Feeding(bool is_recomputation) { next_region_only_saves = is_recomputation; }

Tail::Feeding::~Feeding() { next_region_only_saves = false; }

bool Tail::claim_feed() { return std::exchange(next_region_only_saves, false); }

void Tail::run(c10::function_ref<void()> work) const {
  if (run_ == Run::kWhole) return work();
  leave_out([&] {
    work();
    return true;
  });
}

Tensor Tail::result_of(c10::function_ref<Tensor()> work) const {
  if (run_ == Run::kWhole) return work();
  Tensor result;
  const auto [sizes, strides, options, requires_grad] = leave_out([&] {
    result = work();
    return std::tuple(result.sizes().vec(), result.strides().vec(), result.options(),
                      result.requires_grad());
  });
  if (run_ == Run::kForward) return result;
  // The forward's result was no leaf, so the code after it may write to it.
  return at::_unsafe_view(
      at::empty_strided(sizes, strides, options).set_requires_grad(requires_grad), sizes);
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
