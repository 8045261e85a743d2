#include "trainer/inputs.h"

#include "base/error.h"
#include "base/log.h"
#include "kernels/cpu/simd.h"
#include "kernels/gpu/gpu.h"
#include "models/adapters/peft_folder.h"
#include "parallel/device.h"
#include "quantize/model_defaults.h"
#include "quantize/preflight.h"
#include "trainer/job/job_data.h"
#include "trainer/job/job_model.h"
#include "trainer/job/special_tokens.h"
#include "trainer/job/torchtitan_defaults.h"
#include "trainer/plan/memory_check.h"

namespace switchyard::trainer {
namespace {

// GPT-OSS's config gives 0.9, which would outweigh cross-entropy. transformers applies it only when
// asked for the routers' logits.
double choose_aux_loss_coeff(const Job& job, const models::ModelConfig& config) {
  constexpr double kLargestInherited = 0.1;
  constexpr double kUsual = 0.001;
  const double own = config.balance.aux_loss_coeff;
  const bool is_inherited = job.model.path && !job.model.config.contains("router_aux_loss_coef") &&
                            !job.model.config.contains("aux_loss_alpha");
  if (job.moe.aux_loss_coeff || !is_inherited || own <= kLargestInherited)
    return job.moe.aux_loss_coeff.value_or(own);
  log::info("moe.aux_loss_coeff is {}, since the config's {} would outweigh cross-entropy", kUsual,
            own);
  return kUsual;
}

at::ScalarType choose_compute_dtype(at::ScalarType choice, at::Device device) {
  return device.is_cpu()
             ? parallel::choose_dtype(choice, kernels::simd::has_bfloat16_instructions())
             : parallel::choose_dtype(choice, device);
}

Inputs::Quantization plan_quantization(const Inputs& inputs, int64_t ranks, int64_t ranks_here) {
  const Job& job = inputs.job;
  const bool fits = can_quantize_on(inputs.device, inputs.config);
  if (!fits)
    log::warn("a block is too large to quantize on one GPU, so that stage will use the CPU");
  quantize::Plan plan(
      job.quantize, job.training.seq_len, "quantize.",
      fits && parallel::choose_dtype(parallel::kAutoDtype, inputs.device) == at::kBFloat16);
  // That stage reads the trained model's folder, and only carries its prediction layer.
  const models::ModelConfig config = models::parse_model_config(inputs.config.json);
  plan = quantize::fit_to_model(plan, job.quantize, config, inputs.tokenizer_files);
  const quantize::Layout layout = quantize::choose_layout(plan, config, inputs.tokenizer_files);
  quantize::warn_of_layout(plan, layout);
  const auto with_seqlen = [&](const data::Corpus& corpus, const char* key) {
    return corpus.with_seq_len(plan.seqlen, fmt::format("{}, cut to quantize.seqlen", key));
  };
  data::Corpus tuning =
      job.quantize.dataset.empty()
          ? with_seqlen(inputs.train, "data.train")
          : with_seqlen(open_calibration_data(job, inputs.tokenizer_files.vocabulary(inputs.config),
                                              plan.seqlen),
                        "quantize.dataset");
  std::optional<data::Corpus> held_out;
  // Validation data that fills no sequence gives way to a part of the tuning data.
  if (inputs.validation && inputs.validation->num_tokens() > plan.seqlen)
    held_out = with_seqlen(*inputs.validation, "data.validation");
  if (held_out && held_out->fingerprint() == tuning.fingerprint()) held_out.reset();
  Inputs::Quantization quantization{
      plan, {plan, tuning, held_out}, fits ? inputs.device : at::kCPU};
  quantize::require_memory_to_tune_model({plan, layout, quantization.calibration},
                                         kernels::memory_per_rank(quantization.device, ranks_here),
                                         ranks);
  return quantization;
}

OptimizerSettings::ParameterCounts count_parameters(const Job& job,
                                                    const models::ModelConfig& config) {
  const auto shapes = build_job_model(job, config);
  job.optimizer.check(*shapes);
  OptimizerSettings::ParameterCounts counts = job.optimizer.count(*shapes);
  if (job.lora.is_on()) std::swap(counts.frozen, counts.base);
  return counts;
}

// The modules that it has trained whole go on training.
Inputs::StartingAdapter open_adapter(Job& job, const fs::path& path,
                                     const models::ModelConfig& config) {
  const models::PeftFolder folder(path, "lora.path");
  Inputs::StartingAdapter adapter{folder.read(config), folder.fingerprint()};
  std::vector<std::string>& saved = job.lora.modules_to_save;
  for (const auto& [name, values] : adapter.tensors.replaced) {
    if (std::ranges::count(saved, models::module_of(name)) == 0)
      saved.push_back(models::module_of(name));
  }
  adapter.tensors.require_fit(*build_job_model(job, config), job.lora, "lora.path");
  return adapter;
}

void warn_of_idle_keys(const parallel::Degrees& layout) {
  const parallel::Degrees usual;
  const auto warn_if = [](bool is_idle, const char* key, const char* without) {
    if (is_idle) log::warn("parallelism.{} has no effect without {}", key, without);
  };
  warn_if(layout.expert == 1 && layout.expert_chunks > 1, "expert_parallel_chunks",
          "expert parallelism");
  warn_if(layout.pipeline == 1 && layout.pipeline_schedule != usual.pipeline_schedule,
          "pipeline_parallel_schedule", "a pipeline");
  warn_if(layout.pipeline == 1 && layout.pipeline_microbatch_size != usual.pipeline_microbatch_size,
          "pipeline_parallel_microbatch_size", "a pipeline");
  warn_if(layout.stages_per_rank() == 1 &&
              layout.pipeline_stages_per_rank != usual.pipeline_stages_per_rank,
          "pipeline_parallel_stages_per_rank", "an interleaved pipeline");
}

void warn_of_likely_mistakes(const Inputs& inputs) {
  const Job& job = inputs.job;
  warn_of_idle_keys(job.parallelism);
  if (job.training.seq_len > inputs.config.max_positions) {
    log::warn("training.seq_len = {} exceeds the model's max_position_embeddings = {}",
              job.training.seq_len, inputs.config.max_positions);
  }
  if (const auto total = job.lr_scheduler.total_steps; total && *total < job.training.steps) {
    log::warn("the schedule ends at lr_scheduler.total_steps = {}, before training.steps = {}",
              *total, job.training.steps);
  }
  if (const int64_t length = job.lr_scheduler.total_steps.value_or(job.training.steps);
      job.lr_scheduler.warmup_steps >= length) {
    log::warn("lr_scheduler.warmup_steps = {} covers all {} steps, so the rate never decays",
              job.lr_scheduler.warmup_steps, length);
  }
  const auto gathers = [](const models::LayerConfig& layer) { return !layer.mixer.splits_context; };
  if (job.parallelism.context > 1 && std::ranges::any_of(inputs.config.layers, gathers)) {
    log::warn(
        "a mixer of this model does not declare splits_context, so every context-parallel rank "
        "runs it on whole sequences, which costs time and memory");
  }
  const auto& moe = job.moe;
  if (inputs.config.num_experts == 0) {
    if (moe.aux_loss_coeff > 0 || moe.load_balance_coeff > 0 || moe.z_loss_coeff > 0 ||
        moe.capacity_factor || moe.max_rows_per_round)
      log::warn("the model has no experts, so the job's moe section has no effect");
  } else if (moe.load_balance_coeff > 0 && !inputs.config.balance.stores_bias) {
    log::warn(
        "this family's folders have no place for the bias of moe.load_balance_coeff, so the saved "
        "model will route without it");
  }
  if (job.compile.verify && !job.compile.enable)
    log::warn("compile.verify has nothing to do while compile.enable is false");
  if (job.activation_checkpoint.every_nth_block() > inputs.config.num_layers) {
    log::warn(
        "activation_checkpoint.selective_ac_option exceeds the model's {} layers, so none is "
        "checkpointed",
        inputs.config.num_layers);
  }
  const std::string saved_as(c10::getDtypeNames(inputs.export_dtype).first);
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (const Json asked = job.model.config.value(key, Json());
        !asked.is_null() && asked != saved_as) {
      log::warn("model.config.{} has no effect: checkpoint.export_dtype saves the model as {}", key,
                saved_as);
    }
  }
}

}  // namespace

models::ModelConfig describe_model_alone(Job job) {
  if (job.model.path || job.model.config.contains("vocab_size")) job.data.train = Json::array();
  job.data.validation.clear();
  job.quantize_enable = false;
  job.model.init = ModelInit::kRandom;
  models::TokenizerFiles tokenizer_files;
  return describe_model(job, find_model(job), tokenizer_files);
}

parallel::Extents extents_of(const Job& job, const models::ModelConfig& config) {
  parallel::Extents extents{.experts = config.num_experts,
                            .layers = config.num_layers,
                            .vocabulary = config.vocab_size,
                            .seq_len = job.training.seq_len,
                            .global_batch_size = job.training.global_batch_size,
                            .dependent_layers = config.dependent_layers(job.training.seq_len)};
  for (const models::LayerConfig& layer : config.layers)
    extents.heads.insert(layer.mixer.heads.begin(), layer.mixer.heads.end());
  return extents;
}

int64_t choose_local_batch_size(const Job& job, const parallel::Degrees& layout,
                                int64_t all_ranks) {
  const auto& training = job.training;
  const int64_t unit = layout.microbatch_size(1);
  const int64_t ranks = layout.data(all_ranks);
  const int64_t share = training.global_batch_size / ranks;
  const auto require_divisor = [&](const char* key, int64_t size) {
    require(share % size == 0,
            "{} = {} does not divide the {} sequences that each of {} data-parallel ranks takes of "
            "training.global_batch_size = {}",
            key, size, share, ranks, training.global_batch_size);
  };
  require_divisor("parallelism.pipeline_parallel_microbatch_size", unit);
  int64_t size = std::max<int64_t>(8 / unit, 1) * unit;
  while (share % size != 0) size -= unit;
  size = training.local_batch_size.value_or(size);
  require_divisor("training.local_batch_size", size);
  require(size % unit == 0,
          "parallelism.pipeline_parallel_microbatch_size = {} does not divide "
          "training.local_batch_size = {}",
          unit, size);
  return size;
}

void check_layout(const Job& job, const models::ModelConfig& config, int64_t ranks) {
  const auto fits_the_rest = [&](const parallel::Degrees& layout, int64_t on_ranks) {
    try {
      choose_local_batch_size(job, layout, on_ranks);
      return rounds_have_room(job, layout, config);
    } catch (const InputError&) {
      return false;
    }
  };
  job.parallelism.check(ranks, extents_of(job, config), fits_the_rest);
  require(rounds_have_room(job, job.parallelism, config),
          "moe.max_rows_per_round must be at least {}, the rows of one token from each "
          "expert-parallel rank",
          job.parallelism.expert * config.top_k);
}

bool rounds_have_room(const Job& job, const parallel::Degrees& layout,
                      const models::ModelConfig& config) {
  return job.moe.max_rows_per_round.value_or(INT64_MAX) >= layout.expert * config.top_k;
}

Inputs::Inputs(Job given, int64_t ranks, int64_t ranks_here, at::Device on)
    : job(with_global_batch_size(std::move(given), ranks)),
      epochs(job.training.epochs),
      device(on),
      compute_dtype(choose_compute_dtype(job.training.mixed_precision_param, device)),
      model_folder(find_model(job)),
      config(describe_model(job, model_folder, tokenizer_files)) {
  const parallel::Degrees& layout = job.parallelism;
  check_layout(job, config, ranks);
  local_batch_size = choose_local_batch_size(job, layout, ranks);
  microbatch_size = layout.microbatch_size(local_batch_size);
  fit_lora_to_base(job, model_folder, config);
  if (job.lora.path) adapter = open_adapter(job, *job.lora.path, config);
  parameter_counts = count_parameters(job, config);
  check_memory(*this, ranks, ranks_here);

  if (job.loads_weights()) {
    require(job.optimizer.lr.has_value(),
            "optimizer.lr must be set when weights are loaded: the default of {} is for training "
            "from scratch, and would wreck most trained models",
            OptimizerSettings::kFromScratchLr);
    weights = open_weights(job, model_folder, config);
    carried = models::Carried(model_folder, config);
    export_dtype = weights->dtype();
  }
  if (job.checkpoint.export_dtype != parallel::kAutoDtype)
    export_dtype = job.checkpoint.export_dtype;
  job.optimizer.lr = job.optimizer.lr.value_or(OptimizerSettings::kFromScratchLr);
  job.moe.load_balance_coeff = job.moe.load_balance_coeff.value_or(config.balance.bias_step);
  job.moe.aux_loss_coeff = choose_aux_loss_coeff(job, config);

  // This may take hours, so it comes after the checks that do not need it.
  JobData data = open_data(job, tokenizer_files.vocabulary(config));
  train = data.train;
  validation = data.validation;
  if (train.isolates_documents() || (validation && validation->isolates_documents()))
    models::require_isolation_of_documents(config);
  const size_t saved_modules = job.lora.modules_to_save.size();
  settle_special_tokens(*this);
  if (job.lora.modules_to_save.size() > saved_modules) {
    parameter_counts = count_parameters(job, config);
    check_memory(*this, ranks, ranks_here);
  }
  job.training.objective = choose_objective(*this);
  if (job.quantize_enable) quantization = plan_quantization(*this, ranks, ranks_here);
  warn_of_likely_mistakes(*this);
}

std::string Inputs::describe_data(int64_t steps_taken) const {
  Job rest = job;
  rest.training.steps = std::max<int64_t>(job.training.steps - steps_taken, 0);
  return describe_passes(rest, train);
}

}  // namespace switchyard::trainer
