#include "models/loaded_model.h"

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/storage/mappings.h"
#include "kernels/unrecorded.h"
#include "models/adapters/peft_folder.h"
#include "models/quantized/input_rounding.h"
#include "models/quantized/packed_weight.h"

namespace switchyard::models {
namespace {

using formats::QuantizedWeight;
using kernels::PackedMatrix;

constexpr const char* kEmbeddingWeight = "model.embed_tokens.weight";

struct Loader {
  void load(LanguageModel& model) const;
  // `tensors` are those of one parameter: a single one, or one for each expert.
  void load_floats(std::span<const FileTensor> tensors, nn::Parameter& slot) const;
  void load_linear(std::span<const FileTensor> tensors, LinearLayer& layer,
                   bool packs_floats) const;
  void load_table(const FileTensor& tensor, nn::Parameter& slot) const;
  Tensor read(const FileTensor& tensor) const;
  std::optional<QuantizedWeight> read_quantized(const FileTensor& tensor) const;
  Tensor read_floats(const FileTensor& tensor) const;
  Tensor read_narrow(const FileTensor& tensor) const;  // It leaves 16-bit floats as they are.
  PackedMatrix pack_floats(const FileTensor& tensor) const;

  const WeightFiles& files;
  std::string folder;
  at::TensorOptions options;
  bool packs;
  std::optional<LoadedModel::ForInference> inference;  // Only on a CPU.
  bool narrows_floats = false;                         // Wide matrices become bfloat16.
  bool copies_head = false;                // The folder's is tied, and the model's is not.
  std::map<std::string, Tensor> replaced;  // By an adapter.
  mutable bool has_warned = false;
};

// The linear layers that only Switchyard's code calls. A user's module may read its layers'
// weights, and latent attention multiplies by the transpose of one.
std::set<std::string> weights_of_built_in_layers(LanguageModel& model) {
  std::set<std::string> owners;
  std::set<std::string> weights;
  model.walk([&](nn::Module& module, const std::string& path) {
    if (dynamic_cast<nn::BuiltIn*>(&module) != nullptr) owners.insert(path);
    const auto* layer = dynamic_cast<LinearLayer*>(&module);
    if (layer == nullptr || path.ends_with(".kv_b_proj.")) return;
    if (owners.contains(path.substr(0, path.rfind('.', path.size() - 2) + 1)))
      weights.insert(path + layer->weight.name());
  });
  return weights;
}

void require_finite(const Tensor& values, const std::string& folder, const FileTensor& tensor) {
  const auto [lowest, highest] = values.aminmax();
  require(std::isfinite(lowest.item<double>()) && std::isfinite(highest.item<double>()),
          "{}: {} holds a NaN or an infinity", folder, tensor.name);
}

Tensor Loader::read(const FileTensor& tensor) const {
  return replaced.contains(tensor.name) ? replaced.at(tensor.name) : files.read(tensor);
}

std::optional<QuantizedWeight> Loader::read_quantized(const FileTensor& tensor) const {
  return replaced.contains(tensor.name) ? std::nullopt : files.read_quantized(tensor);
}

Tensor Loader::read_narrow(const FileTensor& tensor) const {
  Tensor values = read(tensor);
  if (values.element_size() != 2 || !values.is_floating_point())
    values = values.to(narrows_floats ? at::kBFloat16 : at::kFloat);
  require_finite(values, folder, tensor);
  return values;
}

PackedMatrix Loader::pack_floats(const FileTensor& tensor) const {
  const Tensor values = read_narrow(tensor);
  return {values, inference && inference->may_round && values.element_size() == 2};
}

// The embedding gives float32 rows, but only those that are looked up are widened.
void Loader::load_table(const FileTensor& tensor, nn::Parameter& slot) const {
  slot.bind(read_narrow(tensor).clone(at::MemoryFormat::Contiguous));
  slot.keep_float32();
}

Tensor Loader::read_floats(const FileTensor& tensor) const {
  Tensor values = at::empty(tensor.sizes, options).copy_(read(tensor));
  require_finite(values, folder, tensor);
  return values;
}

void Loader::load_floats(std::span<const FileTensor> tensors, nn::Parameter& slot) const {
  const Tensor values =
      at::empty(slot->sizes(), slot.is_always_float32() ? options.dtype(at::kFloat) : options);
  slot.bind(values.variable_data());
  files.load_into(std::array{nn::Piece{{tensors[0].parameter, &slot}, 0, values.view(-1)}});
  if (replaced.contains(tensors[0].name)) values.copy_(read(tensors[0]));
}

void Loader::load_linear(std::span<const FileTensor> tensors, LinearLayer& layer,
                         bool packs_floats) const {
  std::vector<PackedWeight::Matrix> matrices(tensors.size(), Tensor());
  std::optional<formats::Encoding> inputs;
  double input_range = 0;
  // A family's own projection is given the weight as floats, and packing would bypass it.
  const bool may_pack = packs && !layer.has_projections();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<QuantizedWeight> weight = read_quantized(tensors[i]);
    const std::optional<formats::Encoding> own = weight ? weight->scheme.inputs : std::nullopt;
    if (i == 0) inputs = own;
    require(own == inputs,
            "{}: {} and {} round their inputs differently, which is not supported yet; give a "
            "layer's experts one scheme for activations",
            folder, tensors[0].name, tensors[i].name);
    if (!weight) continue;
    if (weight->input_range.defined()) {
      const auto range = weight->input_range.item<double>();
      if (input_range != 0 && range != input_range && !std::exchange(has_warned, true)) {
        log::warn("{}: the experts of {} have different input scales; all get the widest", folder,
                  tensors[0].parameter);
      }
      input_range = std::max(input_range, range);
    }
    if (may_pack && weight->scheme.weights.is_integer()) {
      PackedMatrix matrix = pack(*weight, options.device());
      matrix.may_round_inputs = inference && inference->may_round;
      matrices[i] = std::move(matrix);
    }
  }

  const auto is_float = [](const auto& matrix) { return std::holds_alternative<Tensor>(matrix); };
  for (size_t i = 0; may_pack && packs_floats && i < tensors.size(); ++i) {
    if (is_float(matrices[i])) matrices[i] = pack_floats(tensors[i]);
  }
  if (std::ranges::all_of(matrices, is_float)) {
    load_floats(tensors, layer.weight);
  } else {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (is_float(matrices[i])) matrices[i] = read_floats(tensors[i]);
    }
    layer.add_projection<PackedWeight>("packed", std::move(matrices));
  }
  if (inputs) round_inputs(layer, *inputs, options.device()).range->fill_(input_range);
}

void Loader::load(LanguageModel& model) const {
  std::map<std::string, std::vector<FileTensor>> tensors;
  for (const FileTensor& tensor : file_tensors(model)) tensors[tensor.parameter].push_back(tensor);
  if (copies_head) tensors["lm_head.weight"] = tensors.at(kEmbeddingWeight);
  const auto linear = linear_layers(model);
  const auto packable = inference ? weights_of_built_in_layers(model) : std::set<std::string>();
  for (const auto& [name, slot] : model.named_parameters()) {
    const std::vector<FileTensor>& own = tensors.at(name);
    if (linear.contains(name)) {
      load_linear(own, *linear.at(name), packable.contains(name));
    } else {
      const auto stored = read_quantized(own[0]);
      require(!stored || !stored->scheme.inputs,
              "{} rounds the inputs of {}, which is supported only for linear layers", folder,
              name);
      const bool is_only_looked_up = name == kEmbeddingWeight && !model.config().tie_embeddings;
      if (inference && is_only_looked_up) {
        load_table(own[0], *slot);
      } else {
        load_floats(own, *slot);
      }
    }
    release_mapped_pages();
  }
}

// An adapter's folder may have the tokeniser and the stop tokens that it was trained with.
void take_tokenizer(TokenizerFiles& files, const fs::path& adapter) {
  const TokenizerFiles own(adapter);
  if (!own.has_tokenizer()) return;
  const TokenizerFiles base = files;
  if (own.generation_config().empty()) {
    files.use_tokenizer(adapter);
  } else {
    files = own;
  }
  if (!files.chat_template_text()) files.copy_chat_templates(base);
}

}  // namespace

LoadedModel::LoadedModel(const fs::path& folder, std::string_view key, at::Device device,
                         at::ScalarType dtype, Integers integers)
    : model(build_model(read_model_config(folder, key))), tokenizer_files(folder) {
  const WeightFiles files(folder, model->config());
  stored_dtype = files.dtype();
  Loader{files, folder, at::TensorOptions(dtype).device(device), integers == Integers::kPacked}
      .load(*model);
}

LoadedModel::LoadedModel(const fs::path& folder, std::string_view key, at::Device device,
                         at::ScalarType dtype, const ForInference& form)
    : model(build_model(read_model_config(folder, key))), tokenizer_files(folder) {
  ModelConfig config = model->config();
  Adapter adapter;
  if (!form.adapter.empty()) {
    const PeftFolder peft(form.adapter, "--adapter");
    config.vocab_size = std::max(config.vocab_size, peft.vocab_size().value_or(0));
    adapter = peft.read(config);
    take_tokenizer(tokenizer_files, form.adapter);
  }
  const int64_t new_tokens = config.vocab_size - model->config().vocab_size;
  const WeightFiles files(folder, config, WeightFiles::Change::kNone, new_tokens);
  stored_dtype = files.dtype();
  Loader loader{files, folder, at::TensorOptions(dtype).device(device), /*packs=*/true};
  loader.replaced = adapter.replaced;
  if (device.is_cpu()) {
    loader.options = at::kFloat;
    loader.inference = form;
    loader.narrows_floats = dtype == at::kBFloat16;
    // A tied head becomes a layer, so that it can be packed, unless a transform might then take it.
    loader.copies_head = config.tie_embeddings && config.transforms.empty();
    config.tie_embeddings &= !loader.copies_head;
    if (!config.activation) {
      config.activation = kernels::unrecorded::swiglu;
      config.activation_is_pure = true;
    }
  }
  model = build_model(config);
  loader.load(*model);
  adapter.attach_to(*model, loader.options);
}

}  // namespace switchyard::models
