// Tunes a model's parts in order, holding one at a time. Each is asked to give, from the output of
// the quantised parts before it, what the float model has at that depth.
//
// A part's candidates are rounding to nearest, searched scales, and every tenth iterate of a tuning
// that starts from the better of those two. They are judged on a batch that is never tuned on.
//
// P batches in a pass, of which this rank has B sequences each. A sequence keeps its place in the
// batch, and each place has its own shuffle, so any number of ranks makes the same batches.
#pragma once

#include "quantize/step_store.h"
#include "quantize/tuning/borrowing.h"
#include "quantize/tuning/statistics.h"

namespace switchyard::quantize {

class BlockTuner {
 public:
  explicit BlockTuner(const Task& task);  // Which must outlive this.

  // Parts come in order, from kEmbeddingPart. All ranks call these.
  Outcome tune(int64_t part);
  void pass(int64_t part, const Store& store);  // For one that was tuned earlier.

  std::vector<compile::RegionReport> reports() const;

 private:
  // A model's activations before the part that is next.
  struct Stream {
    Tensor tuning_NSD;  // N = P * B.
    Tensor judging_BSD;
  };
  // What a part makes of the judging batch.
  struct Verdict {
    double error = NAN;  // Per token.
    Tensor output_BSD;
  };
  // The candidate with the least error so far.
  struct Best {
    void consider(const WeightSet& weights, Verdict its_verdict);

    Verdict verdict;
    Tensors snapshot;
  };

  // Without tuning, the student is the untuned model, and only the teacher needs the tuning
  // windows.
  bool tunes() const { return task_.plan.iters > 0; }

  // Runs the part on the windows' activations, in place. Returns the experts' load, if it has any.
  Tensor advance(PartialModel& partial, int64_t part, std::span<const int64_t> windows,
                 Tensor& x_NSD) const;
  // The same for the float model. It returns what it saw of the tuning windows, too.
  std::pair<Tensor, InputStatistics::Gathered> advance_teacher(int64_t part);
  Tensor advance_student(int64_t part, const Tensors& values, std::span<const int64_t> windows,
                         Tensor& x_NSD);
  // Takes the student's streams and the untuned one past a part that needs no judging.
  void advance_students(int64_t part, const Tensors& values, const Tensors& untuned_values);

  // Leaves `weights` at the closed form that is best here, and notes the untuned model's choice.
  Best choose_start(int64_t part, WeightSet& weights, const NamedTensors& importance,
                    Outcome& outcome);
  void improve(int64_t part, const WeightSet& weights,
               const std::optional<BorrowedTokens>& borrowed, Best& best);
  std::optional<BorrowedTokens> borrow(int64_t layer, const Tensor& load_E, Json& report);
  Tensor run_student(int64_t part, const Tensor& x_BSD);
  Tensor error(int64_t part, const Tensor& output_BSD, const Tensor& target_BSD,
               bool ignores_outliers = false);
  Verdict judge(int64_t part, const Tensors& values, const Tensor& x_BSD);
  void add_gradients(int64_t part, const WeightSet& weights,
                     const std::optional<BorrowedTokens>& borrowed, int64_t batch);
  void step(const WeightSet& weights, int64_t iteration) const;
  int64_t min_expert_tokens() const;

  const Task& task_;
  int64_t batches_;
  Quantizers quantizers_;
  PartialModel teacher_;
  PartialModel student_;
  std::optional<InputStatistics> statistics_;
  BorrowedTokens::Region borrowed_;
  Stream float_;
  Stream quantized_;
  // The judging batch in the model that has no tuning, so that it is exactly the one of iters = 0.
  Tensor untuned_BSD_;
};

}  // namespace switchyard::quantize
