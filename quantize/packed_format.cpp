#include <c10/util/accumulate.h>

#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "models/file_names.h"
#include "models/halved_experts.h"
#include "models/weight_writer.h"
#include "quantize/folder_format.h"

namespace switchyard::quantize {
namespace {

using formats::TensorEntry;

constexpr std::string_view kEmbedding = "model.embed_tokens.weight";

std::string layer_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

bool is_layer(const FileTensor& tensor) {
  return tensor.sizes.size() == 2 && tensor.name.ends_with(".weight") && tensor.name != kEmbedding;
}

bool halves_experts(const Layout& layout, const models::FileLayout& names) {
  return layout.config.file_layout.interleaved && !names.stacked;
}

// Makes `read` give what models/halved_experts.h says is stored under each name.
template <typename Value>
void halve(std::function<Value(const FileTensor&)>& read) {
  read = [whole = read](const FileTensor& tensor) {
    const auto pair = models::GateAndUp::of(tensor);
    return pair ? pair->half(whole(pair->gate), whole(pair->up)) : whole(tensor);
  };
}

// What is made at one time: a tensor of floats, a stack of them, or the parts of a packed layer.
struct Item {
  std::vector<const FileTensor*> sources;
  std::optional<formats::PackedLayer> packed;
  std::vector<TensorEntry> entries;
};

// In the order of its entries.
std::vector<Tensor> make_tensors(const Item& item, const Rounded& model,
                                 const models::FileLayout& names) {
  if (item.packed) {
    const formats::Parts parts = item.packed->pack(model.quantized(*item.sources[0]));
    std::vector<Tensor> tensors;
    for (const TensorEntry& entry : item.packed->entries()) tensors.push_back(parts.at(entry.name));
    return tensors;
  }
  Tensor stack;
  for (const FileTensor* source : item.sources) {
    const models::Location location = models::locate(*source, names);
    if (!location.is_stack) return {model.floats(*source)};
    location.put(stack, *source->expert, model.floats(*source), item.entries[0].dtype);
  }
  return {stack};
}

// Readers that map a file need each tensor aligned. So the few whose bytes would misalign the next,
// such as single scales, wait until the end, where they go widest type first.
void write_items(const std::vector<Item>& items, const Rounded& model,
                 const models::FileLayout& names, const fs::path& file) {
  const auto waits = [](const TensorEntry& entry) {
    return c10::multiply_integers(entry.shape) * at::elementSize(entry.dtype) % 8 != 0;
  };
  std::vector<TensorEntry> entries;
  for (const Item& item : items) std::ranges::copy(item.entries, std::back_inserter(entries));
  std::ranges::stable_sort(entries, std::greater(), [&](const TensorEntry& entry) -> size_t {
    return waits(entry) ? at::elementSize(entry.dtype) : SIZE_MAX;
  });

  formats::ShardWriter writer(file, entries);
  std::map<std::string, Tensor> waiting;
  for (const Item& item : items) {
    const std::vector<Tensor> tensors = make_tensors(item, model, names);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (waits(item.entries[i])) {
        waiting[item.entries[i].name] = tensors[i].clone();
      } else {
        writer.write(tensors[i]);
      }
    }
  }
  for (const TensorEntry& entry : entries) {
    if (waits(entry)) writer.write(waiting.at(entry.name));
  }
  writer.finish();
}

}  // namespace

std::string FolderLayer::pattern() const {
  std::vector<std::string> patterns;
  for (const std::string& name : names) {
    std::vector<std::string> words;
    for (const auto word : std::views::split(name, '.')) {
      const bool is_index = is_expert && !words.empty() && words.back() == "experts";
      words.push_back(is_index ? "\\d+" : std::string(word.begin(), word.end()));
    }
    patterns.push_back(fmt::format("^{}$", fmt::join(words, "\\.")));
  }
  return fmt::format("{}", fmt::join(patterns, "|"));
}

void PackedFormat::adapt(Layout& layout) const {
  if (expert_layout(layout.config.file_layout)) return;
  size_t dropped = 0;
  for (const FileTensor& tensor : layout.tensors) {
    if (tensor.expert) dropped += layout.schemes.erase(tensor.name);
  }
  if (dropped == 0) return;
  log::warn(
      "the experts stay float, since readers of the {} format cannot load this family's packed; "
      "{}format fake rounds them too",
      name_, prefix_);
}

void PackedFormat::check(const Layout& layout, const models::Companions& /*companions*/) const {
  const Scheme usual = plan(layout).usual;
  std::map<std::string, std::optional<Scheme>> of_first_expert;
  for (const FileTensor& tensor : layout.tensors) {
    const std::optional<Scheme> scheme = stored_scheme(layout, tensor);
    const auto refuse = [&](const Obstacle& obstacle) {
      reject("{0}format {1} cannot hold {2} {3}: {4}; {0}format {5} can", prefix_, name_,
             layer_of(tensor.name), scheme ? "in " + scheme->name() : "as floats", obstacle.reason,
             obstacle.other_format);
    };
    if (scheme) {
      if (!is_layer(tensor)) refuse({"its readers unpack only linear layers", "fake"});
      if (tensor.expert && !expert_layout(layout.config.file_layout))
        refuse({"its readers cannot load this family's experts packed", "fake"});
      if (const auto obstacle = find_obstacle(tensor, *scheme, usual)) refuse(*obstacle);
    }
    if (halves_experts(layout, file_layout(layout))) {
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

fs::path PackedFormat::write(const Rounded& model, const fs::path& folder) const {
  Layout layout = model.layout;
  Rounded stored{layout, model.companions, model.dtype, model.floats, model.quantized};
  const nlohmann::json config = quantization_config(plan(layout));
  const models::FileLayout names = file_layout(layout);
  if (halves_experts(layout, names)) {
    halve(stored.floats);
    halve(stored.quantized);
    layout.config.json.erase("transformers_version");  // A 4 would say that they are not halved.
  }
  std::vector<Item> items;
  std::map<std::string, size_t> item_of;
  for (const FileTensor& tensor : layout.tensors) {
    const models::Location location = models::locate(tensor, names);
    const auto [found, is_new] = item_of.try_emplace(location.name, items.size());
    Item& item = is_new ? items.emplace_back() : items[found->second];
    item.sources.push_back(&tensor);
    if (const auto scheme = stored_scheme(layout, tensor)) {
      item.packed = {packing(*scheme, config), *scheme, tensor.sizes[0], tensor.sizes[1]};
      item.entries = item.packed->entries();
      for (TensorEntry& entry : item.entries) entry.name.insert(0, layer_of(location.name) + ".");
    } else if (is_new) {
      item.entries.push_back(
          {location.name, stored_type(model, tensor), location.as_stored(location.sizes)});
    }
  }
  write_items(items, stored, names, folder / "model.safetensors");
  return finish(stored, folder, config);
}

at::ScalarType PackedFormat::stored_type(const Rounded& model, const FileTensor& tensor) const {
  return model.layout.schemes.contains(tensor.name) ? at::kFloat
                                                    : models::saved_type(tensor, model.dtype);
}

models::FileLayout PackedFormat::file_layout(const Layout& layout) const {
  return expert_layout(layout.config.file_layout).value_or(layout.config.file_layout);
}

std::optional<Scheme> PackedFormat::stored_scheme(const Layout& layout,
                                                  const FileTensor& tensor) const {
  const auto found = layout.schemes.find(tensor.name);
  if (found == layout.schemes.end()) return std::nullopt;
  return as_stored(found->second, tensor.sizes.back());
}

FolderPlan PackedFormat::plan(const Layout& layout) const {
  const models::FileLayout names = file_layout(layout);
  FolderPlan all{layout.usual};
  std::map<Scheme, int64_t> counts;
  for (const FileTensor& tensor : layout.tensors) {
    const models::Location location = models::locate(tensor, names);
    if (!is_layer(tensor) || location.is_stack) continue;
    FolderLayer layer{
        {layer_of(location.name)}, tensor.expert.has_value(), stored_scheme(layout, tensor)};
    if (location.name != tensor.name) layer.names.push_back(layer_of(tensor.name));
    if (layer.scheme) ++counts[*layer.scheme];
    all.layers.push_back(std::move(layer));
  }
  if (layout.config.tie_embeddings) all.layers.push_back({{std::string(kHeadLayer)}, false});
  require(!counts.empty(), "no layer is left for {0}format {1} to pack; {0}format fake needs none",
          prefix_, name_);
  if (!counts.contains(all.usual)) {
    all.usual =
        std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; })->first;
  }
  return all;
}

}  // namespace switchyard::quantize
