#include "trainer/objectives/distillation.h"

#include "base/error.h"
#include "base/log.h"
#include "hub/hub.h"
#include "models/logit_chunks.h"
#include "trainer/job/same_job.h"

namespace switchyard::trainer {
namespace {

constexpr const char* kTeacherKey = "distill.teacher";

// Returns how many ids both models score.
int64_t require_same_vocabulary(const Inputs& inputs, const models::ModelConfig& teacher,
                                const models::TokenizerFiles& files) {
  const int64_t own_size = inputs.config.vocab_size;
  if (!files.has_tokenizer() || !inputs.tokenizer_files.has_tokenizer()) {
    require(teacher.vocab_size == own_size, "{} has a vocabulary of {} tokens, and the model {}",
            kTeacherKey, teacher.vocab_size, own_size);
    return own_size;
  }
  const int64_t shared = std::min(teacher.vocab_size, own_size);
  const data::Tokenizer& ours = inputs.tokenizer_files.tokenizer();
  const data::Tokenizer& theirs = files.tokenizer();
  const int64_t used = std::min<int64_t>(ours.size(), own_size);
  require(used <= std::min<int64_t>(theirs.size(), shared),
          "{} has another tokeniser: it knows {} tokens, and the model's has {}", kTeacherKey,
          std::min<int64_t>(theirs.size(), teacher.vocab_size), used);
  for (int32_t id = 0; id < used; ++id) {
    const std::string own = ours.decode({&id, 1});
    const std::string other = theirs.decode({&id, 1});
    require(own == other, "{} has another tokeniser: its token {} is {:?}, and the model's is {:?}",
            kTeacherKey, id, other, own);
  }
  return shared;
}

}  // namespace

void Distillation::declare(Options& options) {
  options.add("teacher", teacher_name_,
              "A Hugging Face folder or hub id with the model's tokeniser, float or quantised.");
  options.add("temperature", temperature_, "Divides both models' logits in the KL.").above(0);
  options
      .add("alpha", alpha_,
           "The loss is alpha * temperature^2 * KL(teacher || model) + (1 - alpha) * "
           "cross-entropy.")
      .above(0)
      .at_most(1);
}

void Distillation::open(const Inputs& inputs) {
  if (!teacher_name_) reject("training.objective = distill needs a {}", kTeacherKey);
  folder_ = hub::resolve(*teacher_name_, kTeacherKey, hub::Wanted::kDescription);
  const models::ModelConfig config = models::read_model_config(folder_, kTeacherKey);
  shared_tokens_ = require_same_vocabulary(inputs, config, models::TokenizerFiles(folder_));
  if (inputs.train.isolates_documents() ||
      (inputs.validation && inputs.validation->isolates_documents()))
    models::require_isolation_of_documents(config);
  if (inputs.job.training.seq_len > config.max_positions) {
    log::warn("training.seq_len = {} exceeds the teacher's max_position_embeddings = {}",
              inputs.job.training.seq_len, config.max_positions);
  }
  folder_ = hub::resolve(*teacher_name_, kTeacherKey, hub::Wanted::kWeights);
  weights_ = describe_weights(models::WeightFiles(folder_, config));
}

void Distillation::start(const Inputs& inputs) {
  teacher_ = std::make_shared<models::LoadedModel>(
      folder_, kTeacherKey, inputs.device, inputs.compute_dtype,
      models::LoadedModel::ForInference{.may_round = inputs.compute_dtype != at::kFloat});
}

nlohmann::json Distillation::file_contents() const { return {{"teacher", weights_}}; }

double Distillation::held_bytes(double bytes_per_weight) const {
  if (!teacher_name_) return 0;
  const models::ModelConfig config = models::read_model_config(
      hub::resolve(*teacher_name_, kTeacherKey, hub::Wanted::kDescription), kTeacherKey);
  const auto all = static_cast<double>(config.num_parameters());
  const auto table = static_cast<double>(config.vocab_size * config.hidden_size);
  const double in_blocks = all - table * (config.tie_embeddings ? 1 : 2);
  const nlohmann::json& bits = member(member(config.json, "quantization_config"), "bits");
  constexpr double kBitsForScales = 0.5;
  return 2 * table * bytes_per_weight +
         in_blocks *
             (bits.is_number() ? (bits.get<double>() + kBitsForScales) / 8 : bytes_per_weight);
}

std::vector<Term> Distillation::terms() const {
  return {{kTerm, alpha_ * temperature_ * temperature_}, {CrossEntropy::kTerm, 1 - alpha_}};
}

Tensor Distillation::teacher_states(const data::Batch& batch) const {
  Tensor x_BSD;
  {
    const c10::InferenceMode inference;
    models::BlockRunner runner(teacher_->model->config());
    x_BSD = teacher_->model->decode(batch.inputs_BS, runner, batch.positions_BS).x_BSD;
  }
  return x_BSD.clone();  // A backward pass cannot keep what that mode has made.
}

TermValues Distillation::evaluate(const Predictions& predictions, const data::Batch& batch) const {
  const auto softened = [temperature = temperature_](const Tensor& logits_TV) {
    const Tensor wide_TV = logits_TV.to(at::kFloat);
    return (temperature == 1 ? wide_TV : wide_TV / temperature).log_softmax(1);
  };
  // The teacher gives no probability to the ids that only the model has.
  const auto kl = [teacher = teacher_, tokens = shared_tokens_, softened](const Tensor& logits_TV,
                                                                          const Tensor& x_TD) {
    Tensor log_p_TV;
    {
      const at::NoGradGuard no_grad;
      log_p_TV = softened(teacher->model->logits(x_TD.unsqueeze(0)).squeeze(0).slice(1, 0, tokens));
    }
    return models::kl_summands(log_p_TV, softened(logits_TV).slice(1, 0, tokens)).sum(1);
  };
  TermValues values{{kTerm, predictions.map_logits(teacher_states(batch), kl)}};
  values.emplace(CrossEntropy::kTerm, predictions.cross_entropy(batch.labels_BS));
  return values;
}

}  // namespace switchyard::trainer
