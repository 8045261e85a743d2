// Opens the model that a job names: its config, its tokeniser and its weights.
#pragma once

#include "models/hf/folder.h"
#include "trainer/job/job.h"

namespace switchyard::trainer {

// Where model.path is on this machine, or empty if the job has none. The first fetches no weights.
fs::path find_description(const Job& job);
fs::path find_model(const Job& job);

// Settles the tokeniser too, since a model described from scratch takes its vocabulary from it.
models::ModelConfig describe_model(const Job& job, const fs::path& folder,
                                   models::TokenizerFiles& tokenizer_files);
models::WeightFiles open_weights(const Job& job, const fs::path& folder,
                                 const models::ModelConfig& config);
// The model as the job trains it, with its adapters.
std::unique_ptr<models::LanguageModel> build_job_model(const Job& job,
                                                       const models::ModelConfig& config,
                                                       const parallel::SequenceSplit& split = {});
// For a job with lora.r whose model differs from its base: widens lora.modules_to_save to the
// tables of a vocabulary that has grown, and warns of other changes.
void fit_lora_to_base(Job& job, const fs::path& folder, const models::ModelConfig& config);

}  // namespace switchyard::trainer
