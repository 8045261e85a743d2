#include "models/prediction_layer.h"

#include "base/error.h"
#include "models/hf/file_names.h"

namespace switchyard::models {
namespace {

std::string prediction_block(const ModelConfig& config) {
  return fmt::format("model.layers.{}.", config.num_layers);
}

void name_prediction_layer(ModelConfig& config, bool is_under_mtp) {
  FileLayout& names = config.file_layout;
  const std::string own = PredictionLayer::kPath;
  const std::string block = prediction_block(config);
  if (is_under_mtp) {
    names.renames.insert(names.renames.end(), {{block, "mtp.layers.0."},
                                               {own + "enorm", "mtp.pre_fc_norm_embedding"},
                                               {own + "hnorm", "mtp.pre_fc_norm_hidden"},
                                               {own + "eh_proj", "mtp.fc"},
                                               {own, "mtp."}});
    return;
  }
  names.renames.insert(names.renames.end(),
                       {{own + "norm", block + "shared_head.norm"}, {own, block}});
  const std::string embedding = "model.embed_tokens.weight";
  names.copies = {{embedding, file_name(block + "embed_tokens.weight", names)},
                  {config.tie_embeddings ? embedding : "lm_head.weight",
                   file_name(block + "shared_head.head.weight", names)}};
}

}  // namespace

ModelConfig with_prediction_layer(ModelConfig config) {
  if (!config.prediction) reject("{} has no layer for multi-token prediction", config.family);
  const PredictionConfig prediction = *config.prediction;
  const nlohmann::json& count = member(config.json, prediction.count_key.c_str());
  require(count.is_null() || count == 0 || count == 1,
          "{} = {} is not supported in training; only one prediction layer is",
          prediction.count_key, count.dump());
  config.layers.push_back(prediction.layer);
  name_prediction_layer(config, prediction.is_under_mtp);
  return config;
}

bool is_of_prediction_layer(const std::string& name, const ModelConfig& config) {
  return name.starts_with(PredictionLayer::kPath) || name.starts_with(prediction_block(config));
}

PredictionLayer::PredictionLayer(const ModelConfig& config)
    : embedding_norm_(adopt_child("enorm", make_norm(config))),
      hidden_norm_(adopt_child("hnorm", make_norm(config))),
      projection_(add_child<Linear>("eh_proj", 2 * config.hidden_size, config.hidden_size)),
      norm_(adopt_child("norm", make_norm(config))) {}

Tensor PredictionLayer::before_block(const Input& in) const {
  return projection_(at::cat({embedding_norm_(in.embedded_BSD), hidden_norm_(in.hidden_BSD)}, -1));
}

}  // namespace switchyard::models
