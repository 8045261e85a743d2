#pragma once

#include "models/adapters/adapter.h"
#include "quantize/autoround.h"
#include "trainer/job/job.h"

namespace switchyard::trainer {

// All that a job names, opened and checked against each other. Constructing it is where bad input
// is found: it writes nothing but the cache of tokens, and does not communicate.
struct Inputs {
  // At least `ranks_here` of the ranks share this machine.
  Inputs(Job given, int64_t ranks, int64_t ranks_here = 1, at::Device on = at::kCPU);

  // Its tokens, and the passes over them that are to come.
  std::string describe_data(int64_t steps_taken = 0) const;
  const Objective& objective() const { return job.objectives.at(job.training.objective)(); }

  Job job;  // With the defaults that depend on the model or the data filled in.
  std::optional<double> epochs;  // What job.training.steps was worked out from, if anything.
  int64_t local_batch_size;
  int64_t microbatch_size;  // Sequences per pass.
  at::Device device;
  at::ScalarType compute_dtype;
  fs::path model_folder;  // Where model.path is on this machine.
  models::TokenizerFiles tokenizer_files;
  models::ModelConfig config;
  OptimizerSettings::ParameterCounts parameter_counts;
  std::optional<models::WeightFiles> weights;
  struct StartingAdapter {
    models::Adapter tensors;
    uint64_t hash;
  };
  std::optional<StartingAdapter> adapter;  // That of lora.path.
  models::Carried carried;
  at::ScalarType export_dtype = at::kFloat;
  data::Corpus train;
  std::optional<data::Corpus> validation;

  struct Quantization {
    quantize::Plan plan;
    quantize::Calibration calibration;
    at::Device device;  // The job's, or the CPU if a block does not fit there.
  };
  std::optional<Quantization> quantization;
};

// These parts of it read no weights, and no data unless that decides the vocabulary.
models::ModelConfig describe_model_alone(Job job);
parallel::Extents extents_of(const Job& job, const models::ModelConfig& config);
void check_layout(const Job& job, const models::ModelConfig& config, int64_t ranks);
// Whether moe.max_rows_per_round holds the rows of one token from each expert-parallel rank.
bool rounds_have_room(const Job& job, const parallel::Degrees& layout,
                      const models::ModelConfig& config);
// A multiple of a pipeline's microbatch that divides a rank's share of the batch.
int64_t choose_local_batch_size(const Job& job, const parallel::Degrees& layout, int64_t all_ranks);

}  // namespace switchyard::trainer
