#include "trainer/inputs.h"

#include "base/error.h"
#include "base/log.h"
#include "data/data_files.h"
#include "data/sample_order.h"
#include "hub/hub.h"
#include "models/upcycle.h"
#include "trainer/device.h"
#include "trainer/memory.h"

namespace switchyard::trainer {
namespace {

// With no weight anywhere, the entries are one source.
std::vector<data::Source> training_sources(const Job& job) {
  const Json& entries = job.data.train;
  const bool is_mix =
      std::ranges::any_of(entries, [](const Json& entry) { return entry.contains("weight"); });
  std::vector<data::Source> sources(is_mix ? 0 : 1);
  for (const Json& entry : entries) {
    const double weight = entry.is_object() ? entry.value("weight", 1.0) : 1;
    if (weight == 0) continue;
    if (is_mix) sources.push_back({.weight = weight});
    sources.back().patterns.push_back(entry.is_object() ? entry["path"] : entry);
  }
  require(!sources.empty(), "every weight in data.train is 0");
  return sources;
}

bool has_text(const Job& job) {
  return std::ranges::any_of(training_sources(job), data::has_text, &data::Source::patterns) ||
         data::has_text(job.data.validation) ||
         (job.quantize_enable && data::has_text(job.quantize.dataset));
}

data::CorpusSettings corpus_settings(const Job& job) {
  const std::string& isolate = job.data.isolate_documents;
  return {job.data.text_field, isolate == "auto" ? std::nullopt : std::optional(isolate == "true"),
          job.data.cache_dir};
}

// Also turns the job's epochs into steps.
data::Corpus open_training_data(Job& job, const data::Vocabulary& vocabulary) {
  auto& training = job.training;
  data::Corpus corpus = data::Corpus::mix(training_sources(job), vocabulary, training.seq_len,
                                          "data.train", corpus_settings(job));
  if (const auto epochs = std::exchange(training.epochs, std::nullopt)) {
    // Whole samples first, or the rounding of 1.1 * 100 could add a step.
    const double samples = std::max(std::round(*epochs * corpus.num_windows()), 1.0);
    const double steps = std::ceil(samples / training.global_batch_size);
    require(steps <= INT32_MAX, "training.epochs = {} would take more than {} steps", *epochs,
            INT32_MAX);
    training.steps = static_cast<int64_t>(steps);
  }
  return corpus;
}

std::optional<data::Corpus> open_validation_data(const Job& job,
                                                 const data::Vocabulary& vocabulary) {
  if (job.data.validation.empty()) return std::nullopt;
  return data::Corpus(job.data.validation, vocabulary, job.training.seq_len, "data.validation",
                      corpus_settings(job));
}

data::Corpus open_calibration_data(const Job& job, const data::Vocabulary& vocabulary,
                                   int64_t seqlen) {
  return {job.quantize.dataset, vocabulary, seqlen, "quantize.dataset", corpus_settings(job)};
}

std::string describe_passes(const Job& job, const data::Corpus& train) {
  const auto samples = static_cast<double>(job.training.steps * job.training.global_batch_size);
  return fmt::format("data: {} tokens, {:.2f} passes in {} steps of {} x {}{}",
                     log::with_commas(train.num_tokens()),
                     samples / static_cast<double>(train.num_windows()), job.training.steps,
                     job.training.global_batch_size, job.training.seq_len,
                     train.describe_sources(samples));
}

// Returns whether the model's own token ids have lost their meaning.
bool choose_tokenizer(const Job& job, const nlohmann::json& config,
                      models::Companions& companions) {
  const auto& choice = job.data.tokenizer;
  if (choice && *choice != "bytes") {
    const models::Companions own = companions;
    companions.use_tokenizer(models::find_tokenizer(*choice, "data.tokenizer"));
    if (job.loads_weights()) companions.require_fit_with_weights(own, config);
    const bool differs = own.has_tokenizer() && !own.has_same_tokenizer(companions);
    if (differs && job.loads_weights())
      log::warn("data.tokenizer differs from the tokenizer.json in model.path");
    return differs && !job.loads_weights();
  }
  if (!choice && (companions.has_tokenizer() || !has_text(job))) return false;
  require(!job.loads_weights(),
          "loaded weights need the tokeniser that they were trained with: set data.tokenizer to "
          "its tokenizer.json, or give token ids in a .npy");
  companions.use_byte_tokenizer(/*with_end_token=*/config.value("vocab_size", nlohmann::json()) !=
                                256);
  return true;
}

fs::path find_description(const Job& job) {
  if (!job.model.path) return {};
  return hub::resolve(*job.model.path, "model.path", hub::Wanted::kDescription);
}

fs::path find_model(const Job& job) {
  // A job that loads weights and names no rate is refused, so it need not wait for them.
  if (!job.loads_weights() || !job.optimizer.lr) return find_description(job);
  return hub::resolve(*job.model.path, "model.path", hub::Wanted::kWeights);
}

models::WeightFiles open_weights(const Inputs& inputs) {
  using enum models::WeightFiles::Change;
  const fs::path& folder = inputs.model_folder;
  if (!inputs.job.model.upcycle.empty()) return {folder, inputs.config, kUpcycled};
  const auto router_of = [](const nlohmann::json& config) {
    return config.value("router", nlohmann::json());
  };
  const bool is_same =
      router_of(models::read_config_json(folder, "model.path")) == router_of(inputs.config.json);
  if (!is_same)
    log::warn("model.path has another router; only tensors of the same name and shape carry over");
  return {folder, inputs.config, is_same ? kNone : kRouter};
}

// Settles the tokeniser too, since a model described from scratch takes its vocabulary from it.
models::ModelConfig describe_model(const Job& job, const fs::path& folder,
                                   models::Companions& companions) {
  nlohmann::json json = nlohmann::json::object();
  if (job.model.path) {
    json = models::read_config_json(folder, "model.path");
    companions = models::Companions(folder);
  }
  if (!job.model.upcycle.empty()) json = models::upcycled_config(json, job.model.upcycle);
  json = models::merge_model_config(std::move(json), job.model.config);

  const bool ids_changed = choose_tokenizer(job, json, companions);
  companions.use_chat_template(job.data.chat_template);
  if (ids_changed) {
    companions.forget_generation_config();
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (!job.model.config.contains(key)) json.erase(key);
    }
  }
  if (companions.has_tokenizer() && (ids_changed || !job.model.path)) {
    if (json["vocab_size"].is_null()) json["vocab_size"] = companions.tokenizer().size();
    const auto end = companions.end_token();
    if (end && json["eos_token_id"].is_null() && json["vocab_size"] > *end)
      json["eos_token_id"] = *end;
  }
  try {
    models::ModelConfig config = models::parse_model_config(std::move(json));
    models::require_own_keys(config, job.model.config);
    return config;
  } catch (const InputError& error) {
    reject("model.config: {}", error.what());
  }
}

Inputs::Stage plan_stage(const Inputs& inputs) {
  const Job& job = inputs.job;
  const bool fits = can_quantize_on(inputs.device, inputs.config);
  if (!fits)
    log::warn("a block is too large to quantize on one GPU, so that stage will use the CPU");
  quantize::Plan plan(job.quantize, job.training.seq_len, "quantize.",
                      fits && choose_dtype("auto", inputs.device) == at::kBFloat16);
  quantize::choose_layout(plan, inputs.config, inputs.companions);
  const auto with_seqlen = [&](const data::Corpus& corpus, const char* key) {
    return corpus.with_seq_len(plan.seqlen, fmt::format("{}, cut to quantize.seqlen", key));
  };
  data::Corpus tuning =
      job.quantize.dataset.empty()
          ? with_seqlen(inputs.train, "data.train")
          : with_seqlen(open_calibration_data(job, inputs.companions.vocabulary(inputs.config),
                                              plan.seqlen),
                        "quantize.dataset");
  std::optional<data::Corpus> held_out;
  if (inputs.validation) held_out = with_seqlen(*inputs.validation, "data.validation");
  if (held_out && held_out->fingerprint() == tuning.fingerprint()) held_out.reset();
  return {plan, {plan, tuning, held_out}, fits ? inputs.device : at::kCPU};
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
  job.model.init = "random";
  models::Companions companions;
  return describe_model(job, find_model(job), companions);
}

parallel::Extents extents_of(const Job& job, const models::ModelConfig& config) {
  return {config.num_experts, config.num_kv_heads,  config.num_layers,
          config.vocab_size,  job.training.seq_len, job.training.global_batch_size};
}

int64_t choose_local_batch_size(const Job& job, const parallel::Degrees& layout,
                                int64_t all_ranks) {
  const auto& training = job.training;
  const int64_t unit = layout.pipeline > 1 ? layout.pipeline_microbatch_size : 1;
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
    : job(std::move(given)),
      device(on),
      compute_dtype(choose_dtype(job.training.mixed_precision_param, device)),
      model_folder(find_model(job)),
      config(describe_model(job, model_folder, companions)) {
  const parallel::Degrees& layout = job.parallelism;
  check_layout(job, config, ranks);
  local_batch_size = choose_local_batch_size(job, layout, ranks);
  microbatch_size = layout.pipeline > 1 ? layout.pipeline_microbatch_size : local_batch_size;
  models::LanguageModel shapes(config);
  job.optimizer.check(shapes);
  census = job.optimizer.count(shapes);
  check_memory(*this, ranks, ranks_here);

  if (job.loads_weights()) {
    require(job.optimizer.lr.has_value(),
            "optimizer.lr must be set when weights are loaded: the default of {} is for training "
            "from scratch, and would wreck most trained models",
            OptimizerSettings::kFromScratchLr);
    weights = open_weights(*this);
    export_dtype = weights->dtype();
  }
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    if (job.checkpoint.export_dtype == c10::getDtypeNames(dtype).first) export_dtype = dtype;
  }
  job.optimizer.lr = job.optimizer.lr.value_or(OptimizerSettings::kFromScratchLr);
  job.moe.load_balance_coeff = job.moe.load_balance_coeff.value_or(config.balance.bias_step);
  if (!job.moe.aux_loss_coeff && config.balance.aux_loss_coeff > 0.1) {
    log::warn(
        "the model's config gives the balancing loss a weight of {}, which may outweigh "
        "cross-entropy; moe.aux_loss_coeff overrides it",
        config.balance.aux_loss_coeff);
  }
  job.moe.aux_loss_coeff = job.moe.aux_loss_coeff.value_or(config.balance.aux_loss_coeff);

  // This may take hours, so it comes after the checks that do not need it.
  train = open_training_data(job, companions.vocabulary(config));
  validation = open_validation_data(job, companions.vocabulary(config));
  if (job.quantize_enable) quantization = plan_stage(*this);
  warn_of_likely_mistakes(*this);
}

std::string Inputs::describe_data() const { return describe_passes(job, train); }

std::string prepare_data(Job job, int64_t num_shown) {
  models::Companions companions;
  const data::Vocabulary vocabulary =
      companions.vocabulary(describe_model(job, find_description(job), companions));
  const data::Corpus train = open_training_data(job, vocabulary);
  log::info("{}", describe_passes(job, train));
  if (const auto validation = open_validation_data(job, vocabulary)) {
    log::info("validation: {} tokens", log::with_commas(validation->num_tokens()));
  }
  if (job.quantize_enable && !job.quantize.dataset.empty()) {
    const quantize::Plan plan(job.quantize, job.training.seq_len, "quantize.");
    open_calibration_data(job, vocabulary, plan.seqlen);
  }
  const data::SampleOrder order(train.num_windows(), job.data.shuffle, job.debug.seed);
  std::string text;
  for (int64_t sample = 0; sample < num_shown; ++sample) {
    text += fmt::format("sample {}\n{}", sample,
                        train.show(train.window_of(sample, order),
                                   companions.has_tokenizer() ? &companions.tokenizer() : nullptr));
  }
  return text;
}

}  // namespace switchyard::trainer
