// Whether two descriptions of a job are the same: a run's and its folder's, or two ranks'.
#pragma once

#include "parallel/world.h"
#include "trainer/inputs.h"

namespace switchyard::trainer {

// What decides the trained weights, with hashes in place of paths. Layout, compilation, logging
// and the like do not.
nlohmann::json identity(const Inputs& inputs);
std::string describe_weights(const models::WeightFiles& weights);  // As that has them.

struct Difference {
  std::string key;  // Dotted.
  std::string first;
  std::string second;
};

// The first key whose values differ.
std::optional<Difference> find_difference(const nlohmann::json& first,
                                          const nlohmann::json& second);

// Every rank calls it. Throws a JobError on all, which names a key, unless all pass the same.
void require_agreement(const nlohmann::json& mine, const parallel::World& world);

// What ranks must agree on. Files count by their content, since machines may mount them elsewhere.
nlohmann::json settings_without_paths(const Job& job);
nlohmann::json contents(const Inputs& inputs);

}  // namespace switchyard::trainer
