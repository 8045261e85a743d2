#include "trainer/job/job_model.h"

#include "base/error.h"
#include "base/log.h"
#include "hub/hub.h"
#include "models/adapters/lora.h"
#include "models/hf/upcycle.h"
#include "models/hf/wrapper.h"
#include "trainer/job/job_data.h"

namespace switchyard::trainer {
namespace {

// Returns whether the model's own token ids have lost their meaning.
bool choose_tokenizer(const Job& job, const nlohmann::json& config,
                      models::TokenizerFiles& tokenizer_files) {
  const auto& choice = job.data.tokenizer;
  if (choice && *choice != "bytes") {
    const models::TokenizerFiles own = tokenizer_files;
    tokenizer_files.use_tokenizer(models::find_tokenizer(*choice, "data.tokenizer"));
    if (!job.loads_weights())
      return own.has_tokenizer() && !own.has_same_tokenizer(tokenizer_files);
    tokenizer_files.require_fit_with_weights(own, config);
    if (!tokenizer_files.chat_template_text()) tokenizer_files.copy_chat_templates(own);
    return false;
  }
  if (!choice && (tokenizer_files.has_tokenizer() || !has_text(job))) return false;
  require(!job.loads_weights(),
          "loaded weights need the tokeniser that they were trained with: set data.tokenizer to "
          "its tokenizer.json, or give token ids in a .npy");
  tokenizer_files.use_byte_tokenizer(
      /*with_end_token=*/config.value("vocab_size", nlohmann::json()) != 256);
  return true;
}

// Whether the model's vocabulary should grow to the tokeniser's. Trained weights may gain added
// tokens, and others only from a tokeniser that was found to extend their own.
bool outgrows_model(const Job& job, const fs::path& folder, const nlohmann::json& config,
                    const models::TokenizerFiles& tokenizer_files) {
  const nlohmann::json& size = member(config, "vocab_size");
  if (!size.is_number_unsigned() || job.model.config.contains("vocab_size") ||
      !tokenizer_files.has_tokenizer())
    return false;
  if (!job.data.tokenizer && job.data.chat_template.empty() && !has_text(job)) return false;
  const data::Tokenizer& tokenizer = tokenizer_files.tokenizer();
  if (size >= tokenizer.size() || tokenizer_files.lacks_only_image_token(size)) return false;
  if (!job.loads_weights() ||
      (job.data.tokenizer && models::TokenizerFiles(folder).has_tokenizer()))
    return true;
  for (int32_t id = size; id < tokenizer.size(); ++id) {
    if (tokenizer.find_added(tokenizer.decode({&id, 1})) != id) return false;
  }
  return true;
}

// How many tokens the job's model has beyond those of the weights that it loads.
int64_t count_new_tokens(const Job& job, const nlohmann::json& stored,
                         const models::ModelConfig& config) {
  const nlohmann::json& size = member(stored, "vocab_size");
  if (!size.is_number_unsigned() || size >= config.vocab_size) return 0;
  const int64_t count = config.vocab_size - size.get<int64_t>();
  for (const char* table : {"model.embed_tokens.weight", "lm_head.weight"}) {
    require(!job.optimizer.freezes(table),
            "the model gains {} tokens, which could not be learned while optimizer.freeze holds {}",
            count, table);
  }
  log::info("the vocabulary grows from {} to {} tokens", size.dump(), config.vocab_size);
  return count;
}

}  // namespace

fs::path find_description(const Job& job) {
  if (!job.model.path) return {};
  return hub::resolve(*job.model.path, "model.path", hub::Wanted::kDescription);
}

fs::path find_model(const Job& job) {
  // A job that loads weights and names no rate is refused, so it need not wait for them.
  if (!job.loads_weights() || !job.optimizer.lr) return find_description(job);
  return hub::resolve(*job.model.path, "model.path", hub::Wanted::kWeights);
}

models::WeightFiles open_weights(const Job& job, const fs::path& folder,
                                 const models::ModelConfig& config) {
  using enum models::WeightFiles::Change;
  const nlohmann::json stored = models::read_config_json(folder, "model.path");
  const int64_t new_tokens = count_new_tokens(job, stored, config);
  if (!job.model.upcycle.empty()) return {folder, config, kUpcycled, new_tokens};
  const auto router_of = [](const nlohmann::json& json) {
    return json.value("router", nlohmann::json());
  };
  const bool is_same = router_of(stored) == router_of(config.json);
  if (!is_same)
    log::warn("model.path has another router; only tensors of the same name and shape carry over");
  return {folder, config, is_same ? kNone : kRouter, new_tokens};
}

std::unique_ptr<models::LanguageModel> build_job_model(const Job& job,
                                                       const models::ModelConfig& config,
                                                       const parallel::SequenceSplit& split) {
  return models::build_model(
      config, {[&](models::LanguageModel& model) { models::add_lora(model, job.lora); }}, split);
}

void fit_lora_to_base(Job& job, const fs::path& folder, const models::ModelConfig& config) {
  if (!job.lora.is_on()) return;
  const models::ModelConfig base = models::read_model_config(folder, "model.path");
  if (base.vocab_size < config.vocab_size) job.lora.save_token_tables();
  for (const auto& [key, value] : job.model.config.items()) {
    if (key == "vocab_size" || key.find("aux_loss") != std::string::npos ||
        member(base.json, key.c_str()) == member(config.json, key.c_str()))
      continue;
    log::warn(
        "adapter/ has no place for model.config.{}, so load it over a base whose config.json says "
        "the same, or use model/",
        key);
  }
}

models::ModelConfig describe_model(const Job& job, const fs::path& folder,
                                   models::TokenizerFiles& tokenizer_files) {
  nlohmann::json json = nlohmann::json::object();
  if (job.model.path) {
    json = models::read_config_json(folder, "model.path");
    tokenizer_files = models::TokenizerFiles(folder);
  }
  // Without the towers' weights, the result is the language model alone.
  if (!job.loads_weights()) json.erase(models::kOuterConfig);
  if (!job.model.upcycle.empty()) json = models::upcycled_config(json, job.model.upcycle);
  json = models::merge_model_config(std::move(json), job.model.config);

  const bool ids_changed = choose_tokenizer(job, json, tokenizer_files);
  tokenizer_files.use_chat_template(job.data.chat_template);
  if (ids_changed) {
    tokenizer_files.forget_generation_config();
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (!job.model.config.contains(key)) json.erase(key);
    }
  }
  if (outgrows_model(job, folder, json, tokenizer_files))
    json["vocab_size"] = tokenizer_files.tokenizer().size();
  if (tokenizer_files.has_tokenizer() && (ids_changed || !job.model.path)) {
    if (json["vocab_size"].is_null()) json["vocab_size"] = tokenizer_files.tokenizer().size();
    const auto end = tokenizer_files.end_token();
    if (end && json["eos_token_id"].is_null() && json["vocab_size"] > *end)
      json["eos_token_id"] = *end;
  }
  const char* key = "model.config";
  try {
    models::ModelConfig config = models::parse_model_config(std::move(json));
    models::require_own_keys(config, job.model.config);
    key = "mtp.loss_coeff";
    return trains_prediction_layer(job) ? models::with_prediction_layer(std::move(config)) : config;
  } catch (const InputError& error) {
    reject("{}: {}", key, error.what());
  }
}

}  // namespace switchyard::trainer
