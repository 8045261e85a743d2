// A checkpoint whose recomputation stops at the last tensor that the backward reads.
//
//   checkpoint_with_tail([&](const Tensors& in, const Tail& tail) {
//     const Tensors y = tail.feed(mlp_region, in);  // Repeated without its last matmul.
//     return Tensors{tail.result_of([&] { return ranks.all_sum(y[0]); })};  // Not repeated.
//   }, inputs);
//
// The function says where its tail is, and always returns in the ordinary way. So no exception
// passes through its code, it finishes the exchanges that it has started, and every rank leaves out
// the same collectives, whatever each happened to save.
#pragma once

#include "compile/checkpoint.h"

namespace switchyard::compile {

// The work whose results only the checkpoint's caller needs. In a recomputation those results are
// uninitialised, and it is an error if a tensor that the backward reads depends on one.
class Tail {
 public:
  // With this one nothing is left out. A checkpoint inside another, or inside a region, gets it.
  Tail() = default;

  // Calls a region. A recomputation runs only the part of its graph that the saved tensors, its
  // writes and its operators with effects need. Eager code runs to its end.
  template <typename Region, typename... Arguments>
  auto feed(Region& region, Arguments&&... arguments) const {
    const Feeding feeding(run_ == Run::kRecomputation);
    return region(std::forward<Arguments>(arguments)...);
  }

  // A recomputation skips these, so the forward keeps whatever `work` saves for the backward.
  void run(c10::function_ref<void()> work) const;
  Tensor result_of(c10::function_ref<Tensor()> work) const;

  // For Region: whether the call that has just begun may leave its results uninitialised. The
  // answer is given once, so regions inside that call compute theirs.
  static bool claim_feed();

 private:
  enum class Run : uint8_t { kWhole, kForward, kRecomputation };

  struct Feeding {
    explicit Feeding(bool is_recomputation);
    Feeding(const Feeding&) = delete;
    Feeding& operator=(const Feeding&) = delete;
    ~Feeding();
  };

  explicit Tail(Run run) : run_(run) {}
  friend Tensors checkpoint_with_tail(std::function<Tensors(const Tensors&, const Tail&)> function,
                                      const Tensors& inputs);

  Run run_ = Run::kWhole;
};

// As checkpoint(), keeping only the inputs.
Tensors checkpoint_with_tail(std::function<Tensors(const Tensors&, const Tail&)> function,
                             const Tensors& inputs);

}  // namespace switchyard::compile
