#include "models/hf/weights.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/storage/mappings.h"
#include "formats/mapped_tensor.h"
#include "models/hf/file_names.h"
#include "models/hf/token_rows.h"
#include "models/hf/weight_writer.h"
#include "models/prediction_layer.h"
#include "models/quantized/halved_experts.h"

namespace switchyard::models {
namespace {

using formats::Window;
using Untaken = std::map<std::string, Tensor>;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

// Some writers keep a tied weight under both names, and some under the head's alone.
void merge_tied_head(Untaken& tensors, const FileLayout& names, const std::string& folder) {
  const auto head = tensors.extract(file_name(kHead, names));
  if (head.empty()) return;
  const auto [embedding, was_missing] =
      tensors.emplace(file_name(kEmbedding, names), head.mapped());
  require(was_missing || head.mapped().to(embedding->second.dtype()).equal(embedding->second),
          "{} has an lm_head.weight of its own, which tie_word_embeddings = true would discard",
          folder);
}

// Drawn on the CPU, so that every device starts from the same numbers.
Tensor initial_values(const ModelConfig& config, const FileTensor& tensor, uint64_t seed) {
  Tensor values = at::empty(tensor.sizes, at::kFloat);
  const auto generator = at::make_generator<at::CPUGeneratorImpl>(hash_bytes(tensor.name, seed));
  if (const auto start = tensor.slot->start())
    return values.uniform_(start->first, start->second, generator);
  values.normal_(0, config.init_std, generator);
  if (tensor.name == kEmbedding && config.pad_token) values[*config.pad_token].zero_();
  return values;
}

bool is_of_router(const std::string& name, const FileLayout& layout = {}) {
  return name.find(renamed(fmt::format(".{}.{}.", layout.block, layout.router), layout)) !=
         std::string::npos;
}

// The same tensor in the model that was upcycled.
FileTensor as_dense(FileTensor tensor) {
  if (!std::exchange(tensor.expert, std::nullopt)) return tensor;
  constexpr std::string_view kList = "experts.";
  tensor.name = tensor.parameter.erase(tensor.parameter.rfind(kList), kList.size());
  return tensor;
}

}  // namespace

void initialize_weights(const ModelConfig& config, Pieces pieces, uint64_t seed) {
  fill_pieces(pieces,
              [&](const FileTensor& tensor) { return initial_values(config, tensor, seed); });
}

WeightFiles::WeightFiles(const fs::path& folder, ModelConfig config, Change change,
                         int64_t new_tokens)
    : folder_(folder), config_(std::move(config)) {
  StoredWeights stored(folder, config_.json.value("quantization_config", nlohmann::json()));
  Untaken& untaken = stored.untaken();
  config_.file_layout = with_stored_body(config_.file_layout, untaken);
  if (config_.tie_embeddings) merge_tied_head(untaken, config_.file_layout, folder_);
  find_sources(stored, change, new_tokens);

  // Carried hands these on.
  extract_towers(untaken, config_);
  if (!config_.has_prediction_layer()) extract_prediction_layers(untaken, config_);
  for (const Rename& copy : config_.file_layout.copies) {
    const std::string layer = copy.theirs.substr(0, copy.theirs.rfind('.') + 1);
    std::erase_if(untaken, [&](const auto& entry) { return entry.first.starts_with(layer); });
  }
  if (change == Change::kRouter) {
    for (const FileLayout& layout : accepted_layouts(config_.file_layout))
      std::erase_if(untaken, [&](const auto& entry) { return is_of_router(entry.first, layout); });
  }
  // Old releases of transformers saved these, which follow from the config.
  std::erase_if(untaken,
                [](const auto& entry) { return entry.first.ends_with(".rotary_emb.inv_freq"); });
  // AutoGPTQ gives every layer a bias.
  std::erase_if(untaken, [&](const auto& entry) {
    return entry.first.ends_with(".bias") && config_.json.contains("quantization_config") &&
           entry.second.is_floating_point() &&
           !entry.second.to(at::kFloat).any().template item<bool>();
  });
  if (!untaken.empty()) {
    reject("{} has the tensor {}, for which the model's config has no place", folder_,
           untaken.begin()->first);
  }
  const Tensor& embedding = sources_.at(kEmbedding).weight.tensors[0];
  dtype_ = embedding.is_floating_point() && embedding.element_size() > 1 ? embedding.scalar_type()
                                                                         : at::kBFloat16;
}

void WeightFiles::find_sources(StoredWeights& stored, Change change, int64_t new_tokens) {
  const bool was_dense = change == Change::kUpcycled;
  const std::vector<FileLayout> layouts =
      was_dense ? std::vector<FileLayout>(1) : accepted_layouts(config_.file_layout);
  std::map<std::string, StoredWeight> taken;  // A stack is asked for many times.
  const auto find = [&](const FileTensor& tensor) {
    for (const FileLayout& layout : layouts) {
      Location location = locate(tensor, layout);
      if (auto weight = stored.take(location, renamed(tensor.name, layout)))
        taken.emplace(location.name, std::move(*weight));
      if (taken.contains(location.name)) return location;
    }
    return locate(tensor, layouts[0]);
  };
  const bool is_halved = has_halved_experts(config_);
  const bool adds_prediction_layer =
      config_.has_prediction_layer() && count_prediction_layers(stored.untaken(), config_) == 0;
  if (adds_prediction_layer) log::info("{} has no prediction layer, so a new one starts", folder_);
  std::vector<GateAndUp> halved;
  const auto shapes = build_model(config_);
  for (const FileTensor& tensor : file_tensors(*shapes)) {
    if (adds_prediction_layer && is_of_prediction_layer(tensor.name, config_)) continue;
    Location location = find(was_dense ? as_dense(tensor) : tensor);
    const bool grows = new_tokens > 0 && (tensor.name == kEmbedding || tensor.name == kHead);
    if (grows) location.sizes[0] -= new_tokens;
    const auto found = taken.find(location.name);
    const bool fits = found != taken.end() && found->second.sizes == location.sizes;
    if (!fits && change != Change::kNone && is_of_router(tensor.name)) continue;
    require(found != taken.end(), "{} lacks the tensor {}", folder_, location.name);
    const StoredWeight& weight = found->second;
    require(fits, "{}: {} has shape {}, but the model's config gives {}", folder_, location.name,
            location.as_stored(weight.sizes), location.as_stored(location.sizes));
    sources_[tensor.name] = {location.is_stack ? weight.expert(*tensor.expert) : weight,
                             location.rows};
    if (grows) sources_[tensor.name].weight = with_new_rows(weight, config_.vocab_size);
    if (!is_halved || location.is_stack) continue;
    if (const auto pair = GateAndUp::of(tensor); pair && pair->index == 0) halved.push_back(*pair);
  }
  for (const auto& [gate, up, index] : halved) {
    StoredWeight& first = sources_.at(gate.name).weight;
    StoredWeight& second = sources_.at(up.name).weight;
    std::tie(first, second) = std::pair(GateAndUp::of(gate)->restore(first, second),
                                        GateAndUp::of(up)->restore(first, second));
  }
}

std::vector<int64_t> WeightFiles::tokens_with_zero_embedding() const {
  return find_zero_rows(sources_.at(kEmbedding).weight);
}

void WeightFiles::renew_embeddings(std::vector<int64_t> tokens) {
  StoredWeight& embedding = sources_.at(kEmbedding).weight;
  embedding = with_new_rows(embedding, config_.vocab_size, std::move(tokens));
}

uint64_t WeightFiles::fingerprint() const {
  uint64_t hash = 0;
  for (const auto& [name, source] : sources_) {
    const int64_t size = source.rows.count * Window::whole(source.weight.sizes).columns.count;
    for (const Tensor& tensor : source.weight.tensors) {
      const Tensor own = at::atleast_1d(tensor).slice(0, source.rows.first);
      const int64_t count = std::min({size, own.numel(), 4096 / own.element_size()});
      hash = hash_bytes(formats::bytes_of(own.as_strided({count}, {1})), hash);
    }
  }
  return hash;
}

Tensor WeightFiles::read(const FileTensor& tensor) const {
  const auto& [weight, rows] = sources_.at(tensor.name);
  return weight.read({rows, Window::whole(tensor.sizes).columns}).reshape(tensor.sizes);
}

std::optional<formats::QuantizedWeight> WeightFiles::read_quantized(
    const FileTensor& tensor) const {
  const StoredWeight& weight = sources_.at(tensor.name).weight;
  return weight.unpack ? std::optional(weight.unpack()) : std::nullopt;
}

void WeightFiles::load_into(Pieces pieces, uint64_t seed) const {
  const auto source = [&](const FileTensor& tensor, const Window& window) {
    if (!sources_.contains(tensor.name)) return window.of(initial_values(config_, tensor, seed));
    const auto& [weight, rows] = sources_.at(tensor.name);
    return weight.read({rows[window.rows], window.columns});
  };
  for (const nn::Piece& piece : pieces) {
    fill_pieces({&piece, 1}, source);
    release_mapped_pages();
    const auto [lowest, highest] = piece.values.aminmax();
    require(std::isfinite(lowest.item<double>()) && std::isfinite(highest.item<double>()),
            "{}: {} holds a NaN or an infinity", folder_, piece.parameter.name);
  }
}

void save_weights(LanguageModel& model, Pieces pieces, const fs::path& file, at::ScalarType dtype,
                  const parallel::Group& ranks) {
  save_weights(model, pieces, file, dtype, ranks, Carried());
}

}  // namespace switchyard::models
