#include <ranges>
#include <set>

#include "base/error.h"
#include "models/hf/wrapper.h"
#include "models/quantized/halved_experts.h"
#include "quantize/export/folder_format.h"
#include "quantize/export/folder_weights.h"
#include "quantize/fused_layers.h"

namespace switchyard::quantize {
namespace {

using formats::TensorEntry;

std::string layer_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

bool is_layer(const std::string& name, const std::vector<int64_t>& sizes) {
  return sizes.size() == 2 && name.ends_with(".weight") && !name.ends_with(".embed_tokens.weight");
}

bool rounds_experts(const Layout& layout) {
  return std::ranges::any_of(layout.tensors, [&](const FileTensor& tensor) {
    return tensor.expert && layout.schemes.contains(tensor.name);
  });
}

// compressed-tensors unpacks these as bfloat16, so their model must be loaded in that type.
bool has_microscaled_layers(const Layout& layout) {
  return std::ranges::any_of(std::views::values(layout.schemes), [](const Scheme& scheme) {
    return scheme.weights.grid == formats::Grid::kMx ||
           scheme.weights.grid == formats::Grid::kNvfp4;
  });
}

bool halves_experts(const Layout& layout, const models::FileLayout& names) {
  return layout.config.file_layout.interleaved && !names.stacked;
}

// Makes `read` give what models/quantized/halved_experts.h says is stored under each name.
template <typename Value>
void halve(std::function<Value(const FileTensor&)>& read) {
  read = [whole = read](const FileTensor& tensor) {
    const auto pair = models::GateAndUp::of(tensor);
    return pair ? pair->half(whole(pair->gate), whole(pair->up)) : whole(tensor);
  };
}

FolderItem packed_item(const Rounded& model, const FileTensor& tensor, const std::string& name,
                       const formats::PackedLayer& layer) {
  FolderItem item{layer.entries(), [&model, &tensor, layer] {
                    const formats::Parts parts = layer.pack(model.quantized(tensor));
                    std::vector<Tensor> tensors;
                    for (const TensorEntry& entry : layer.entries())
                      tensors.push_back(parts.at(entry.name));
                    return tensors;
                  }};
  for (TensorEntry& entry : item.entries) entry.name.insert(0, name + ".");
  return item;
}

// Finds the layers that vLLM fuses. Where all of them have one scheme, it names the fused module.
void mark_uniform_layers(const models::ModelConfig& config, std::vector<FolderLayer>& layers) {
  const auto fused_in = [&](const FolderLayer& layer) {
    return served_name(config, {.name = layer.names.back() + ".weight"});
  };
  std::map<std::string, std::set<std::optional<Scheme>>> schemes;
  for (const FolderLayer& layer : layers) schemes[fused_in(layer)].insert(layer.scheme);
  for (FolderLayer& layer : layers) {
    layer.is_uniform = schemes.at(fused_in(layer)).size() == 1;
    if (!layer.is_uniform) continue;
    for (const std::string& name : layer.names) {
      if (const auto module = fused_module(config, name)) layer.fused_names.push_back(*module);
    }
  }
}

}  // namespace

bool FolderLayer::is_expert() const { return experts_module(names[0]).has_value(); }

std::vector<std::string> FolderLayer::all_names() const {
  std::vector<std::string> all = names;
  std::ranges::copy(fused_names, std::back_inserter(all));
  return all;
}

std::vector<std::string> tower_names(const models::ModelConfig& config,
                                     const models::Carried& carried) {
  if (models::wrapper_of(config.json) == nullptr) return {};
  constexpr std::string_view kTop = "model.";
  std::set<std::string> names;
  for (std::string name : carried.layer_names()) {
    if (std::ranges::any_of(models::kBodies, [&](const std::string& body) {
          return name.starts_with(body + "layers.");
        }))
      continue;
    if (name.starts_with(kTop)) name.erase(0, kTop.size());
    name = name.substr(0, name.find('.'));
    names.insert({name, std::string(kTop) + name});
  }
  return {names.begin(), names.end()};
}

std::string name_pattern(const std::string& name) {
  std::vector<std::string> words;
  for (const auto word : std::views::split(name, '.')) {
    const bool is_index = !words.empty() && words.back() == "experts";
    words.push_back(is_index ? "\\d+" : std::string(word.begin(), word.end()));
  }
  return fmt::format("^{}", fmt::join(words, "\\."));
}

std::string whole_names_pattern(const std::vector<std::string>& names) {
  return fmt::format("{}$", fmt::join(std::views::transform(names, name_pattern), "$|"));
}

void PackedFormat::adapt(Layout& layout) const {
  if (packs_experts_unasked(layout.config.file_layout)) return;
  for (const FileTensor& tensor : layout.tensors) {
    if (tensor.expert) layout.schemes.erase(tensor.name);
  }
}

void PackedFormat::check(const Layout& layout,
                         const models::TokenizerFiles& /*tokenizer_files*/) const {
  const Scheme usual = plan(layout).usual;
  const bool is_halved = halves_experts(layout, file_layout(layout));
  std::map<std::string, std::optional<Scheme>> of_first_expert;
  for (const FileTensor& tensor : layout.tensors) {
    const std::optional<Scheme> scheme = stored_scheme(layout, tensor);
    const auto refuse = [&](const Obstacle& obstacle) {
      reject("{0}format {1} cannot hold {2} {3}: {4}; {0}format {5} can", prefix_, name_,
             layer_of(tensor.name), scheme ? "in " + scheme->name() : "as floats", obstacle.reason,
             obstacle.other_format);
    };
    if (tensor.expert) {
      if (const auto obstacle = find_experts_obstacle(layout.config.file_layout, scheme))
        refuse(*obstacle);
    }
    if (scheme) {
      if (!is_layer(tensor.name, tensor.sizes))
        refuse({"its readers unpack only linear layers", "fake"});
      if (const auto obstacle = find_obstacle(tensor, *scheme, usual)) refuse(*obstacle);
    }
    if (is_halved) {
      const auto pair = models::GateAndUp::of(tensor);
      if (pair && stored_scheme(layout, pair->gate) != scheme)
        refuse({"in this family, an expert's gate_proj and up_proj must have one scheme", "fake"});
    }
    if (tensor.expert && !mixes_experts() &&
        of_first_expert.try_emplace(tensor.parameter, scheme).first->second != scheme) {
      refuse({"the experts of a layer must have one scheme",
              usual.weights.is_integer() && !usual.inputs ? "auto_round" : "fake"});
    }
  }
}

std::vector<std::string> PackedFormat::drawbacks(const Layout& layout) const {
  const FolderPlan folder = plan(layout);
  const models::FileLayout& published = layout.config.file_layout;
  std::vector<std::string> all;
  if (layout.config.num_experts > 0 && !packs_experts_unasked(published) &&
      !rounds_experts(layout)) {
    all.push_back(fmt::format(
        "the experts stay float, since transformers cannot load this family's packed in {}; "
        "{}format {}",
        name_, prefix_,
        published.interleaved ? "mxfp4 packs them" : "auto_round packs them as integers"));
  }
  const models::Serving& serving = models::family_named(layout.config.family).serving;
  std::map<std::string, std::string> reasons;  // The first for each loader.
  for (const FolderLayer& layer : folder.layers) {
    const auto note = [&](const Unloadable& problem) {
      reasons.try_emplace(
          problem.loader,
          fmt::format("{} {}: {}", layer.names.back(),
                      layer.scheme ? "in " + layer.scheme->name() : "as floats", problem.reason));
    };
    if (!layer.is_uniform) note({kVllm, "it fuses that with matrices of another scheme"});
    if (layer.scheme && layer.names.back() == kHeadLayer && !serving.takes_rounded_head)
      note({kVllm, "it takes this family's head only as floats"});
    std::ranges::for_each(find_unloadable(layout.config, folder, layer), note);
  }
  for (const auto& [loader, reason] : reasons)
    all.push_back(fmt::format("{} will not load this {} folder, for {}", loader, name_, reason));
  return all;
}

fs::path PackedFormat::write(const Rounded& model, const fs::path& folder) const {
  Layout layout = model.layout;
  Rounded stored{layout,       model.tokenizer_files, model.dtype,
                 model.floats, model.quantized,       model.carried};
  const nlohmann::json config = quantization_config(plan(layout, model.carried));
  const models::FileLayout names = file_layout(layout);
  if (halves_experts(layout, names)) {
    halve(stored.floats);
    halve(stored.quantized);
    layout.config.json.erase("transformers_version");  // A 4 would say that they are not halved.
  }
  const auto pack = [&](const std::vector<const FileTensor*>& weights) {
    const FileTensor& tensor = *weights[0];
    const Scheme scheme = as_stored(layout.schemes.at(tensor.name), tensor.sizes[1]);
    return packed_item(stored, tensor, layer_of(models::locate(tensor, names).name),
                       {packing(scheme, config), scheme, tensor.sizes[0], tensor.sizes[1]});
  };
  write_folder_weights(stored, names, pack, folder);
  if (has_microscaled_layers(layout)) stored.dtype = at::kBFloat16;
  return finish(stored, folder, config);
}

bool PackedFormat::has_served_groups(const models::ModelConfig& config, const FolderLayer& layer) {
  const int64_t size = layer.scheme.value_or(Scheme()).weights.group_size;
  if (size == formats::kWholeRow) return !layer.is_expert() || suits_marlin_experts(config);
  return size == 32 || size == 64 || size == 128;
}

bool PackedFormat::suits_marlin_experts(const models::ModelConfig& config) {
  return config.hidden_size % 128 == 0 && config.expert_size % 64 == 0;
}

models::FileLayout PackedFormat::file_layout(const Layout& layout) const {
  const models::FileLayout& published = layout.config.file_layout;
  return packs_experts_unasked(published) || rounds_experts(layout) ? expert_layout(published)
                                                                    : published;
}

std::optional<Scheme> PackedFormat::stored_scheme(const Layout& layout,
                                                  const FileTensor& tensor) const {
  const auto found = layout.schemes.find(tensor.name);
  if (found == layout.schemes.end()) return std::nullopt;
  return as_stored(found->second, tensor.sizes.back());
}

FolderPlan PackedFormat::plan(const Layout& layout, const models::Carried& carried) const {
  // A config names experts one by one, even where the file has them in float stacks.
  const models::FileLayout names = expert_layout(layout.config.file_layout);
  FolderPlan all{layout.usual, names.body};
  std::map<Scheme, int64_t> counts;
  for (const FileTensor& tensor : layout.tensors) {
    if (!is_layer(tensor.name, tensor.sizes)) continue;
    FolderLayer layer{models::known_names(tensor, names), stored_scheme(layout, tensor)};
    for (std::string& name : layer.names) name = layer_of(name);
    if (layer.scheme) ++counts[*layer.scheme];
    all.layers.push_back(std::move(layer));
  }
  if (layout.config.tie_embeddings) all.layers.push_back({{std::string(kHeadLayer)}});
  for (const std::string& name : carried.layer_names()) {
    std::vector<std::string>& known = all.layers.emplace_back().names = {name};
    // In vLLM, a wrapper's towers are at the top, and the head of a prediction layer has a shorter
    // name.
    constexpr std::string_view kTop = "model.";
    if (name.starts_with(kTop) && !name.starts_with(names.body))
      known.push_back(name.substr(kTop.size()));
    if (const size_t at = name.find(".shared_head."); at != std::string::npos)
      known.push_back(name.substr(0, at) + ".head");
  }
  mark_uniform_layers(layout.config, all.layers);
  for (const std::string& name : tower_names(layout.config, carried))
    all.layers.push_back({.names = {name}, .is_tower = true});
  require(!counts.empty(), "no layer is left for {0}format {1} to pack; {0}format fake needs none",
          prefix_, name_);
  if (!counts.contains(all.usual)) {
    all.usual =
        std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; })->first;
  }
  return all;
}

}  // namespace switchyard::quantize
