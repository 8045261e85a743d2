// The objectives that training.objective can name.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "base/options.h"

namespace switchyard::trainer {

class Objective;
struct Inputs;
struct Job;

// Owns an objective of any type. A copy has its own settings, so jobs can be copied.
using AnyObjective = std::function<Objective&()>;
using Objectives = std::map<std::string, AnyObjective>;

template <typename T>
AnyObjective make_objective() {
  return [objective = T()]() mutable -> Objective& { return objective; };
}

// Call it before launch::run_program(). The name is also that of the objective's section of a job,
// so it must differ from every other section's.
void register_objective(const std::string& name, AnyObjective objective);
template <typename T>
void register_objective(const std::string& name) {
  register_objective(name, make_objective<T>());
}

const Objectives& registered_objectives();  // With their default settings.

inline constexpr const char* kAutoObjective = "auto";
inline constexpr const char* kDefaultObjective = "cross_entropy";

// Declares the key `objective`, in the current section.
void declare_objective_choice(Options& options, std::string& name, const Objectives& objectives);
bool trains_prediction_layer(const Job& job);
double bytes_held_by_objective(const Job& job, double bytes_per_weight);
// The name of the job's objective, never `auto`. Opens it, and rejects one that the job does not
// suit.
std::string choose_objective(const Inputs& inputs);

}  // namespace switchyard::trainer
