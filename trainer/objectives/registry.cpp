#include "trainer/objectives/registry.h"

#include "base/error.h"
#include "base/log.h"
#include "trainer/inputs.h"
#include "trainer/objectives/distillation.h"
#include "trainer/objectives/multi_token_prediction.h"
#include "trainer/objectives/terms.h"

namespace switchyard::trainer {
namespace {

Objectives& objective_table() {
  static Objectives table{{kDefaultObjective, make_objective<CrossEntropy>()},
                          {Distillation::kName, make_objective<Distillation>()},
                          {"mtp", make_objective<MultiTokenPrediction>()}};
  return table;
}

std::string implied_objective(const Inputs& inputs) {
  std::vector<std::string> implied;
  for (const auto& [name, objective] : inputs.job.objectives) {
    if (objective().is_implied(inputs)) implied.push_back(name);
  }
  require(implied.size() <= 1,
          "training.objective is auto, but the job implies {}; set it to one of them",
          fmt::join(implied, " and "));
  return implied.empty() ? kDefaultObjective : implied.front();
}

void warn_of_idle_objectives(const Job& job, const std::string& chosen) {
  const Json given = job.values();
  const Json defaults = Job().values();
  for (const auto& [name, objective] : job.objectives) {
    if (name != chosen && defaults.contains(name) && given.at(name) != defaults.at(name))
      log::warn("the job's {} section has no effect, since training.objective is {}", name, chosen);
  }
}

}  // namespace

void register_objective(const std::string& name, AnyObjective objective) {
  if (!is_snake_case(name) || name == kAutoObjective || Job().values().contains(name) ||
      !objective_table().emplace(name, std::move(objective)).second) {
    throw std::invalid_argument(fmt::format(
        "an objective cannot be named '{}'; choose a snake_case name that no other objective and "
        "no section of a job has",
        name));
  }
}

const Objectives& registered_objectives() { return objective_table(); }

void declare_objective_choice(Options& options, std::string& name, const Objectives& objectives) {
  std::vector<std::string> choices{kAutoObjective};
  std::vector<std::string> unbuilt{"dpo", "kto"};
  for (const auto& [each, objective] : objectives) {
    choices.push_back(each);
    std::erase(unbuilt, each);
  }
  options
      .add("objective", name,
           "What training minimises; auto is cross_entropy, unless the job implies another.")
      .one_of(choices)
      .unbuilt(unbuilt);
}

bool trains_prediction_layer(const Job& job) {
  return std::ranges::any_of(job.objectives, [&](const auto& entry) {
    return (job.training.objective == kAutoObjective || job.training.objective == entry.first) &&
           entry.second().trains_prediction_layer();
  });
}

double bytes_held_by_objective(const Job& job, double bytes_per_weight) {
  double bytes = 0;
  for (const auto& [name, objective] : job.objectives) {
    if (job.training.objective == kAutoObjective || job.training.objective == name)
      bytes += objective().held_bytes(bytes_per_weight);
  }
  return bytes;
}

std::string choose_objective(const Inputs& inputs) {
  const Job& job = inputs.job;
  std::string name =
      job.training.objective == kAutoObjective ? implied_objective(inputs) : job.training.objective;
  Objective& objective = job.objectives.at(name)();
  check_terms(name, objective.terms());
  objective.check(inputs);
  objective.open(inputs);
  warn_of_idle_objectives(job, name);
  return name;
}

}  // namespace switchyard::trainer
