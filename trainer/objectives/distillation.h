#pragma once

#include "models/loaded_model.h"
#include "trainer/objectives/cross_entropy.h"

namespace switchyard::trainer {

// Matches a teacher's distribution over the next token (Hinton et al., arXiv:1503.02531).
class Distillation final : public Objective {
 public:
  static constexpr const char* kName = "distill";
  static constexpr const char* kTerm = "kl";

  void declare(Options& options) override;
  bool is_implied(const Inputs& /*inputs*/) const override { return teacher_name_.has_value(); }
  void open(const Inputs& inputs) override;
  void start(const Inputs& inputs) override;
  nlohmann::json file_contents() const override;
  double held_bytes(double bytes_per_weight) const override;

  std::vector<Term> terms() const override;
  TermValues evaluate(const Predictions& predictions, const data::Batch& batch) const override;

 private:
  Tensor teacher_states(const data::Batch& batch) const;

  std::optional<std::string> teacher_name_;
  double temperature_ = 1;
  double alpha_ = 1;

  fs::path folder_;
  std::string weights_;
  int64_t shared_tokens_ = 0;  // The vocabularies may differ in their padding.
  std::shared_ptr<const models::LoadedModel> teacher_;
};

}  // namespace switchyard::trainer
