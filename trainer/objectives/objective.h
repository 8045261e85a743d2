// What training minimises: a weighted sum of named terms.
//
// An objective gives each term one value per item, such as a token or a sequence, and says which
// items count. The trainer adds those up over microbatches and ranks, and divides by their number
// in the global batch. An objective always sees whole sequences, so it needs to know nothing of the
// layout. Its one rule is that an item's value depends on that item's sequence alone.
//
// B sequences of a microbatch, S positions.
#pragma once

#include <variant>

#include "trainer/objectives/predictions.h"
#include "trainer/objectives/registry.h"

namespace switchyard::trainer {

// The usual items. Neither has padding, a prompt, or the filler that ends a validation.
inline Tensor labelled_tokens(const data::Batch& batch) {
  return batch.labels_BS != data::kIgnoredLabel;
}
inline Tensor labelled_sequences(const data::Batch& batch) { return labelled_tokens(batch).any(1); }

struct Term {
  std::string name;   // Its key in metrics.jsonl and validation.jsonl.
  double weight = 1;  // With 0, it is only logged.
  // Which of a microbatch's items it is the mean over, as a boolean tensor.
  std::function<Tensor(const data::Batch&)> over = labelled_tokens;
};

// By term, a tensor with the shape of that term's `over`, or the fused cross-entropy.
using TermValues = std::map<std::string, std::variant<Tensor, FusedCrossEntropy>>;

// A subclass must be copyable, and its initial members are its default settings.
class Objective {
 public:
  Objective() = default;
  Objective(const Objective&) = default;
  Objective& operator=(const Objective&) = default;
  virtual ~Objective() = default;

  // Adds its settings, which become the job's section of its name. They are part of what makes a
  // run that run, so a job that changes one does not resume unless it allows the change.
  virtual void declare(Options& /*options*/) {}
  // Whether `training.objective: auto` should choose it, given its settings and the job's data.
  virtual bool is_implied(const Inputs& /*inputs*/) const { return false; }
  // Whether the model should have its layer for multi-token prediction, if this is its objective.
  virtual bool trains_prediction_layer() const { return false; }
  // Throws an InputError if it has been chosen for a job that it cannot train.
  virtual void check(const Inputs& /*inputs*/) const {}

  // These four are for an objective that needs files, such as another model. open() follows
  // check(), and finds and checks them. start() loads them, into a copy of the objective, on the
  // ranks that will evaluate it.
  virtual void open(const Inputs& /*inputs*/) {}
  virtual void start(const Inputs& /*inputs*/) {}
  // After open(): what the files hold, by setting. It stands for their paths when jobs are
  // compared.
  virtual nlohmann::json file_contents() const { return nlohmann::json::object(); }
  // What start() would allocate, for `plan`.
  virtual double held_bytes(double /*bytes_per_weight*/) const { return 0; }

  virtual std::vector<Term> terms() const = 0;
  // Ordinary eager code, run once for each microbatch of training and of validation. All ranks that
  // share a sequence run it on the same values, and communicate inside `predictions`.
  virtual TermValues evaluate(const Predictions& predictions, const data::Batch& batch) const = 0;
};

}  // namespace switchyard::trainer
