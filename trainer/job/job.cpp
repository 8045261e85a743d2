#include "trainer/job/job.h"

#include "base/error.h"
#include "models/config.h"
#include "models/hf/upcycle.h"
#include "trainer/job/torchtitan_defaults.h"
#include "trainer/job/torchtitan_keys.h"
#include "trainer/objectives/objective.h"

namespace switchyard::trainer {
namespace {

constexpr double kLongestTimeout = 1e9;

constexpr Named<ModelInit> kModelInits[] = {{"auto", ModelInit::kAuto},
                                            {"random", ModelInit::kRandom}};
constexpr Named<AuxLossScope> kAuxLossScopes[] = {{"sequence", AuxLossScope::kSequence},
                                                  {"batch", AuxLossScope::kBatch}};

void declare_inputs(Job& job, Options& options) {
  options.section("job");
  options.add("dump_folder", job.job.dump_folder, "Where the run's output goes.");
  options.add("device", job.job.device, parallel::kDeviceChoices,
              "Where to compute; auto takes one GPU per rank, if there are any.");

  options.section("model");
  options.add("path", job.model.path, "A Hugging Face folder or hub id to start from.");
  options.add("init", job.model.init, kModelInits,
              "auto takes the weights at model.path, if there is one.");
  options
      .add("config", job.model.config,
           "Keys of config.json, over those from model.path: --model.config.hidden_size 512.")
      .with_keys(models::model_config_keys());
  options
      .add("upcycle", job.model.upcycle,
           "Makes an MoE of the dense model at model.path, each expert a copy of the MLP: "
           "{num_experts: 8, num_experts_per_tok: 2}.")
      .with_keys({std::begin(models::kUpcycleKeys), std::end(models::kUpcycleKeys)});

  options.section("lora");
  job.lora.declare(options);

  options.section("data");
  job.data.declare(options);
}

void declare_training(Job& job, Options& options) {
  options.section("training");
  options.add("steps", job.training.steps, "Optimiser steps.").at_least(1).at_most(INT32_MAX);
  options
      .add("epochs", job.training.epochs,
           "Passes over data.train, in place of steps, which it is rounded up to.")
      .above(0);
  options.add("seq_len", job.training.seq_len, "Tokens per sequence.").at_least(1).at_most(1 << 24);
  options
      .add("global_batch_size", job.training.global_batch_size,
           "Sequences per step, over all ranks. -1 is a local batch for each data-parallel rank, "
           "and is the default if local_batch_size is set; a resumed run then keeps its batch.")
      .at_least(-1)
      .at_most(1 << 24);
  options
      .add("local_batch_size", job.training.local_batch_size,
           "Sequences per rank per pass; if unset, the largest divisor of its share up to 8. A "
           "pipeline cuts them into microbatches.")
      .at_least(1);
  options
      .add("max_norm", job.training.max_norm,
           "The global gradient norm to clip to; 0 does not clip.")
      .at_least(0);
  options.add(
      "mixed_precision_param", job.training.mixed_precision_param, parallel::kComputeDtypes,
      "The dtype to compute in. auto is that of the run being resumed, or else bfloat16 where "
      "it is the faster one on every rank's GPU or CPU, and float32 elsewhere. Master "
      "weights, sums between ranks, routers and the loss stay float32.");
  declare_objective_choice(options, job.training.objective, job.objectives);
  for (const auto& [name, objective] : job.objectives) {
    options.section(name);
    objective().declare(options);
  }

  options.section("optimizer");
  job.optimizer.declare(options);
  options.section("lr_scheduler");
  job.lr_scheduler.declare(options);

  options.section("moe");
  options
      .add("aux_loss_coeff", job.moe.aux_loss_coeff,
           "Weight of the balancing loss; if unset, the model's router_aux_loss_coef, or 0.001 if "
           "model.path gives one above 0.1.")
      .at_least(0);
  options.add(
      "aux_loss_scope", job.moe.aux_loss_scope, kAuxLossScopes,
      "What that loss balances: each sequence, or the global batch. With several passes or a "
      "pipeline, batch adds a forward pass to count the load.");
  options
      .add("load_balance_coeff", job.moe.load_balance_coeff,
           "Step of a bias that steers tokens towards idle experts. If unset, 0.001 in "
           "families whose files hold such a bias, and no bias in others.")
      .at_least(0);
  options.add("z_loss_coeff", job.moe.z_loss_coeff, "Weight of the router's z-loss.").at_least(0);
  options
      .add("max_rows_per_round", job.moe.max_rows_per_round,
           "The most (token, expert) rows that reach a rank at once. More go in rounds, each "
           "recomputed in the backward; none is dropped.")
      .at_least(1);
  options
      .add("capacity_factor", job.moe.capacity_factor,
           "An expert takes at most this many times an even share of each sequence, and drops the "
           "rest. If unset, it drops none.")
      .above(0);
}

void declare_execution(Job& job, Options& options) {
  options.section("parallelism");
  job.parallelism.declare(options);

  options.section("activation_checkpoint");
  job.activation_checkpoint.declare(options);
  options.section("compile");
  job.compile.declare(options);

  options.section("comm");
  options
      .add("init_timeout_seconds", job.comm.init_timeout_seconds,
           "The longest wait for another rank during the first step and the final save.")
      .above(0)
      .at_most(kLongestTimeout);
  options
      .add("train_timeout_seconds", job.comm.train_timeout_seconds,
           "The same during the other steps.")
      .above(0)
      .at_most(kLongestTimeout);

  options.section("debug");
  options.add("seed", job.debug.seed, "Decides the initial weights and the order of the data.")
      .at_least(0);
  options.add(
      "deterministic", job.debug.deterministic,
      "Make a run on GPUs repeat bit for bit, at some cost in speed. On CPUs it always does.");
  options.add("verify_steps", job.debug.verify_steps, "Steps that `switchyard verify` compares.")
      .at_least(1);
}

void declare_outputs(Job& job, Options& options) {
  options.section("checkpoint");
  job.checkpoint.declare(options);

  options.section("validation");
  options.add("freq", job.validation.freq, "Validate every so many steps, and after the last.")
      .at_least(1);
  options
      .add("steps", job.validation.steps, "Global batches per validation; -1 takes all the data.")
      .at_least(-1)
      .at_most(INT32_MAX);

  options.section("metrics");
  options
      .add("log_freq", job.metrics.log_freq, "Log every so many steps, and the first and the last.")
      .at_least(1);
  options.add("enable_tensorboard", job.metrics.enable_tensorboard,
              "Write TensorBoard event files.");
  options.add("save_tb_folder", job.metrics.save_tb_folder,
              "Where they go, within job.dump_folder.");

  options.section("profiling");
  job.profiling.declare(options);

  options.section("quantize");
  options.add("enable", job.quantize_enable, "Run AutoRound on the final model, into quantized/.");
  job.quantize.declare(options);
}

// The job's length is given as steps or as epochs, and a later `read` overrides an earlier one.
void read_length_once(Job& job, const std::string& where, const std::function<void()>& read) {
  auto& training = job.training;
  const int64_t steps = std::exchange(training.steps, 0);
  const std::optional<double> epochs = training.epochs;
  if (epochs) training.epochs = 0;  // Neither can be set to 0, so a change shows.
  read();
  const bool has_steps = training.steps > 0;
  require(!(has_steps && training.epochs > 0),
          "{}: training.steps and training.epochs are both set; keep one", where);
  if (training.epochs == 0) training.epochs = has_steps ? std::nullopt : epochs;
  if (!has_steps) training.steps = steps;
}

// Templating tools quote numbers and truth values, which the other sections take too.
void unquote_numbers(Json& section) {
  for (const auto& [key, value] : section.items()) {
    if (value.is_object()) unquote_numbers(value);
    if (!value.is_string() || key == "transformers_version") continue;
    const Json plain =
        YamlNode{.kind = YamlNode::Kind::kScalar, .text = value.get<std::string>()}.to_json();
    if (plain.is_number() || plain.is_boolean()) value = plain;
  }
}

void require_subfolder(const char* key, const fs::path& folder) {
  require(folder.is_relative() && std::ranges::find(folder, "..") == folder.end(),
          "{} must lie within job.dump_folder, and {} does not", key, folder.string());
}

}  // namespace

Options Job::options() {
  Options options;
  declare_inputs(*this, options);
  declare_training(*this, options);
  declare_execution(*this, options);
  declare_outputs(*this, options);
  return options;
}

Json Job::values() const { return Job(*this).options().values(); }

Job read_job(const fs::path& file, std::span<const std::string> overrides) {
  Job job;
  Options options = job.options();
  refuse_toml(file);
  const YamlNode root = read_yaml(file);
  refuse_torchtitan_keys(root, overrides);
  read_with_torchtitan_defaults(job, [&] {
    read_length_once(job, file, [&] { options.read(root); });
    // A flag overrides the file even where the two spell a model's key differently.
    const Json from_file = std::exchange(job.model.config, Json::object());
    read_length_once(job, "command line", [&] { options.read_flags(overrides); });
    job.model.config = models::merge_model_config(from_file, job.model.config);
  });
  for (Json* section : {&job.model.config, &job.model.upcycle}) unquote_numbers(*section);

  require(job.model.path || !job.model.config.empty(),
          "the job has no model: set model.path or model.config");
  require(job.model.upcycle.empty() || job.loads_weights(),
          "model.upcycle copies a dense model's weights, so it needs model.path, and model.init "
          "must be auto");
  settle_lora(job);
  job.data.check();
  require(job.validation.steps != 0, "validation.steps must be -1 or at least 1, not 0");
  require_subfolder("metrics.save_tb_folder", job.metrics.save_tb_folder);
  require_subfolder("profiling.save_traces_folder", job.profiling.save_traces_folder);
  job.activation_checkpoint.check();
  job.checkpoint.skipped();
  return job;
}

}  // namespace switchyard::trainer
