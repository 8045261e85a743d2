// How a job differs from the one that wrote a checkpoint or a model.
#pragma once

#include "trainer/agreement.h"

namespace switchyard::trainer {

// What those keep of their job: its identity, and how it came by its state.
nlohmann::json recorded_job(const Inputs& inputs);

// The value of a dotted key in such a record. One that it lacks had its default.
nlohmann::json recorded_value(const nlohmann::json& record, const std::string& key);

// Every difference that would make this another run. The length of the run and the type of its
// export do not.
std::vector<Difference> find_changes(const nlohmann::json& record, const Inputs& inputs);
std::string describe(const std::vector<Difference>& changes);  // "KEY was A and is B, …"

// Rejects a name in checkpoint.allow_changes that is no key and no section.
void check_allowed_changes(const Job& job);
// Those that checkpoint.allow_changes does not cover.
std::vector<Difference> forbidden(std::vector<Difference> changes, const Job& job);

// A stretch that the job would skip, but which began within the first `batches` of a run that did
// not.
std::optional<SavingSettings::Stretch> late_skip(const nlohmann::json& record, const Job& job,
                                                 int64_t batches);

// Whether checkpoint.load_step is still to be obeyed, given the latest that the run has saved. It
// is not if this very job saved that: then the job has only been started again.
bool wants_rollback(const nlohmann::json& record, const Inputs& inputs, int64_t batches);

}  // namespace switchyard::trainer
