#include "models/adapters/peft_folder.h"

#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "formats/mapped_tensor.h"
#include "formats/safetensors.h"
#include "models/hf/file_names.h"
#include "models/hf/wrapper.h"

namespace switchyard::models {
namespace {

using nlohmann::json;
using NamedTensors = std::map<std::string, Tensor>;

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr const char* kPeftEmbedding = "model.embed_tokens.weight";
constexpr const char* kPeftHead = "lm_head.weight";
constexpr const char* kPeftA = ".lora_A.weight";
constexpr const char* kPeftB = ".lora_B.weight";
// peft doubles this matrix's rank and alpha when a config names gate_proj and up_proj.
constexpr const char* kGateUpPattern = R"(.*\.gate_up_proj)";

// Where transformers keeps each tensor once a model is loaded. It stacks the experts of every
// family, and keeps the files' own names for the block and the router if they came stacked.
FileLayout loaded_layout(const FileLayout& files) {
  FileLayout layout{.stacked = true, .interleaved = files.interleaved, .renames = files.renames};
  if (!files.stacked) return layout;
  layout.block = files.block;
  layout.router = files.router.substr(0, files.router.find('.'));
  return layout;
}

std::string without_last_part(const std::string& name) { return name.substr(0, name.rfind('.')); }

// peft wraps the experts twice: first for gate_up_proj, and then for down_proj.
std::string wrapper_name(const Location& location) {
  return without_last_part(location.name) +
         (location.name.ends_with(".gate_up_proj") ? ".base_layer" : "");
}

bool is_set(const json& value) { return !value.empty() && value != false && value != "none"; }

void require_plain_lora(const json& config, const std::string& source) {
  require(member(config, "peft_type") == "LORA",
          "{} has peft_type = {}, and only LORA is supported", source,
          member(config, "peft_type").dump());
  for (const char* key : {"use_dora", "lora_bias", "bias", "fan_in_fan_out", "layer_replication",
                          "use_qalora", "trainable_token_indices", "alora_invocation_tokens",
                          "use_bdlora", "arrow_config", "kasa_config"})
    require(!is_set(member(config, key)), "{} sets {}, which is not supported", source, key);
  const json& start = member(config, "init_lora_weights");
  require(!start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal",
          "{} has init_lora_weights = {}, which may change the base too; have peft save it as a "
          "plain LoRA",
          source, start.dump());
  const json& alphas = member(config, "alpha_pattern");
  require(alphas.empty() || (alphas.size() == 1 && member(alphas, kGateUpPattern).is_number()),
          "{} sets alpha_pattern, which is not supported", source);
}

std::string name_in_text_model(std::string name) {
  if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
  for (const std::string_view body : kBodies) {
    if (name.starts_with(body)) return "model." + name.substr(body.size());
  }
  return name;
}

// Hands out a folder's tensors, and remembers which.
struct PeftReader {
  Tensor take(const std::string& name) {
    if (const auto found = taken.find(name); found != taken.end()) return found->second;
    const auto found = stored.find(name);
    if (found == stored.end()) return {};
    Tensor values = found->second.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    require(values.isfinite().all().item<bool>(), "{}: {} holds a NaN or an infinity", source,
            name);
    return taken[name] = values;
  }

  void require_shape(const std::string& name, const std::vector<int64_t>& sizes) const {
    require(stored.contains(name), "{} lacks the tensor {}", source, name);
    require(stored.at(name).sizes() == sizes,
            "{} is an adapter of another model: {} has shape {}, where this one needs {}", source,
            name, stored.at(name).sizes().vec(), sizes);
  }

  // Undefined if the module has no factors. A stack's are [E R, K] and [N, R E].
  Adapter::Update take_factors(const std::string& module, const Location& location,
                               int64_t expert) {
    const Tensor a = take(module + kPeftA);
    if (!a.defined()) return {};
    const int64_t experts = location.is_stack ? location.sizes[0] : 1;
    const int64_t outputs = location.sizes[location.sizes.size() - 2];
    const int64_t rank = std::max<int64_t>(at::atleast_1d(a).size(0) / experts, 1);
    require_shape(module + kPeftA, {experts * rank, location.sizes.back()});
    require_shape(module + kPeftB, {outputs, rank * experts});
    const Tensor b_NRE = take(module + kPeftB).view({outputs, rank, experts});
    return {a.view({experts, rank, -1})[location.is_stack ? expert : 0],
            location.rows.of(b_NRE.select(2, location.is_stack ? expert : 0), 0)};
  }

  const NamedTensors& stored;
  const std::string& source;
  NamedTensors taken;
};

void put_factors(NamedTensors& tensors, const FileTensor& tensor, const Location& location,
                 const Adapter::Update& update) {
  Tensor& a = tensors[wrapper_name(location) + kPeftA];
  Tensor& b = tensors[wrapper_name(location) + kPeftB];
  if (!tensor.expert) {
    std::tie(a, b) = std::pair(update.a_RK, update.b_NR);
    return;
  }
  const int64_t experts = location.sizes[0];
  const int64_t rank = update.a_RK.size(0);
  if (!a.defined()) {
    a = at::empty({experts * rank, location.sizes[2]}, at::kFloat);
    b = at::empty({location.sizes[1], rank * experts}, at::kFloat);
  }
  a.view({experts, rank, -1})[*tensor.expert].copy_(update.a_RK);
  location.rows.of(b.view({-1, rank, experts}).select(2, *tensor.expert), 0).copy_(update.b_NR);
}

// peft's configs have whole numbers where they can.
Json plain_number(double value) {
  return value == std::round(value) ? Json(std::llround(value)) : Json(value);
}

}  // namespace

PeftFolder::PeftFolder(const fs::path& folder, std::string_view key)
    : folder_(folder), source_(fmt::format("{} {}", key, folder.string())) {
  std::error_code ignored;
  for (const char* name : {kPeftConfig, kPeftWeights}) {
    require(fs::is_regular_file(folder / name, ignored), "{} is no folder with an {}{}", source_,
            name, fs::exists(folder / "adapter", ignored) ? "; a run's is in its adapter/" : "");
  }
  const json config = read_json_object(folder / kPeftConfig);
  require_plain_lora(config, source_);
  const json& rank = member(config, "r");
  require(rank.is_number_integer() && rank >= 1 && rank <= LoraConfig::kLargestRank &&
              member(config, "lora_alpha").is_number() && config["lora_alpha"] > 0,
          "{} needs an r from 1 to {}, and a lora_alpha above 0", source_,
          LoraConfig::kLargestRank);
  config_ = {.r = rank.get<int64_t>(),
             .alpha = config["lora_alpha"].get<double>(),
             .use_rslora = member(config, "use_rslora") == true};
  if (const json& alpha = member(member(config, "alpha_pattern"), kGateUpPattern); !alpha.is_null())
    gate_up_alpha_ = alpha.get<double>();
  for (auto& [name, tensor] : formats::read_safetensors(folder / kPeftWeights))
    tensors_[name_in_text_model(name)] = std::move(tensor);
}

std::optional<int64_t> PeftFolder::vocab_size() const {
  const auto found = tensors_.find(kPeftEmbedding);
  if (found == tensors_.end() || found->second.dim() != 2) return std::nullopt;
  return found->second.size(0);
}

uint64_t PeftFolder::fingerprint() const {
  return hash_bytes(MappedFile(folder_ / kPeftWeights).bytes());
}

Adapter PeftFolder::read(const ModelConfig& base) const {
  const auto shapes = build_model(base);
  const std::map<std::string, LinearLayer*> layers = linear_layers(*shapes);
  const FileLayout loaded = loaded_layout(base.file_layout);
  FileLayout older = base.file_layout;  // transformers 4 had a module for each expert.
  older.stacked = false;
  older.body = loaded.body;
  PeftReader reader{tensors_, source_};
  Adapter adapter;
  std::map<std::string, int64_t> ranks;  // By parameter.
  for (const FileTensor& tensor : file_tensors(*shapes)) {
    const Location location = locate(tensor, loaded);
    if (const Tensor whole = reader.take(location.name); whole.defined()) {
      require(!tensor.expert, "{} replaces whole experts, which is not supported", source_);
      reader.require_shape(location.name, tensor.sizes);
      adapter.replaced[tensor.name] = whole;
    }
    if (!layers.contains(tensor.parameter) || tensor.name == kPeftHead) continue;
    LoraConfig own = config_;
    Adapter::Update update =
        reader.take_factors(wrapper_name(location), location, tensor.expert.value_or(0));
    if (!update.a_RK.defined()) {
      const Location single = locate(tensor, older);
      update = reader.take_factors(wrapper_name(single), single, 0);
    } else if (gate_up_alpha_ && location.name.ends_with(".gate_up_proj")) {
      own.alpha = gate_up_alpha_;
    }
    own.r = update.a_RK.defined() ? update.a_RK.size(0) : 0;
    require(ranks.emplace(tensor.parameter, own.r).first->second == own.r,
            "{} does not give all experts of {} one rank", source_, module_of(tensor.parameter));
    if (own.is_on()) adapter.updates[tensor.name] = {update.a_RK, update.b_NR, own.scale()};
  }
  if (base.tie_embeddings && (tensors_.contains(kPeftHead) || tensors_.contains(kPeftEmbedding))) {
    const Tensor head = reader.take(kPeftHead);
    require(head.defined() && adapter.replaced.contains(kPeftEmbedding) &&
                head.equal(adapter.replaced.at(kPeftEmbedding)),
            "{} has trained the model's tied embedding and head apart, which is not supported",
            source_);
  }
  for (const auto& [name, tensor] : tensors_) {
    require(reader.taken.contains(name),
            "{} has the tensor {}, for which this model has no place; adapters may be on the "
            "blocks' linear layers and experts, but not on routers",
            source_, name);
  }
  require(!tensors_.empty(), "{} holds no tensors", source_);
  return adapter;
}

void write_peft_folder(const fs::path& folder, const Adapter& adapter, const LoraConfig& config,
                       const ModelConfig& base, const std::string& base_name) {
  FileLayout layout = loaded_layout(base.file_layout);
  if (wrapper_of(base.json) != nullptr) layout.body = "model.language_model.";
  const auto shapes = build_model(base);
  const std::vector<FileTensor> all = file_tensors(*shapes);
  std::set<std::string> trained;  // An adapter holds every state, but peft only these modules'.
  for (const FileTensor& tensor : all) {
    if (adapter.replaced.contains(tensor.name) && !tensor.slot->is_state())
      trained.insert(module_of(tensor.name));
  }
  NamedTensors tensors;
  std::set<std::string> modules;
  std::set<std::string> parameters;
  std::set<std::string> saved;
  for (const FileTensor& tensor : all) {
    const Location location = locate(tensor, layout);
    if (const auto found = adapter.updates.find(tensor.name); found != adapter.updates.end()) {
      put_factors(tensors, tensor, location, found->second);
      tensor.expert ? parameters.insert(location.name) : modules.insert(wrapper_name(location));
    } else if (const std::string module = module_of(tensor.name); trained.contains(module)) {
      tensors[location.name] = adapter.replaced.at(tensor.name);
      const std::string rest = tensor.name.substr(module.size());
      if (location.name.ends_with(rest))
        saved.insert(location.name.substr(0, location.name.size() - rest.size()));
    }
  }
  // peft gives each saved module a copy of its own, which would untie these two.
  if (base.tie_embeddings && adapter.replaced.contains(kPeftEmbedding)) {
    tensors[kPeftHead] = adapter.replaced.at(kPeftEmbedding);
    saved.insert("lm_head");
  }
  NamedTensors prefixed;
  for (const auto& [name, tensor] : tensors) prefixed[std::string(kPeftPrefix) + name] = tensor;
  formats::write_safetensors(folder / kPeftWeights, prefixed);
  const auto or_null = [](const auto& names) { return names.empty() ? Json() : Json(names); };
  write_json(folder / kPeftConfig,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_name},
              {"r", config.r},
              {"lora_alpha", plain_number(config.alpha.value_or(static_cast<double>(config.r)))},
              {"use_rslora", config.use_rslora},
              {"target_modules", modules},
              {"target_parameters", or_null(parameters)},
              {"modules_to_save", or_null(saved)},
              {"lora_dropout", 0.0},
              {"bias", "none"},
              {"inference_mode", true}});
}

}  // namespace switchyard::models
