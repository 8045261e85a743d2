#include "quantize/export/gguf/gguf_tensors.h"

#include <charconv>

#include "base/error.h"
#include "quantize/export/gguf/gguf_architecture.h"

namespace switchyard::quantize::gguf {
namespace {

using models::GgufSpec;
using models::GgufTensor;
using models::ModelConfig;

constexpr std::string_view kLayers = "model.layers.";

// For the layers that families share, by our name without its layer and without .weight or .bias.
constexpr std::pair<std::string_view, std::string_view> kRoles[] = {
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks"},
    {"post_attention_layernorm", "ffn_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b"},
    {"mlp.experts.gate_proj", "ffn_gate_exps"},
    {"mlp.experts.up_proj", "ffn_up_exps"},
    {"mlp.experts.down_proj", "ffn_down_exps"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"}};

std::vector<GgufTensor> forms_of(std::string_view name, const GgufSpec& spec,
                                 const ModelConfig& config) {
  if (const auto own = spec.tensors.find(name); own != spec.tensors.end()) return own->second;
  const auto* found = std::ranges::find(kRoles, name, [](const auto& row) { return row.first; });
  if (found == std::end(kRoles)) return {};
  GgufTensor form{.role = std::string(found->second)};
  if (config.centres_norms && form.role.ends_with("_norm"))
    return {models::centred_norm(form.role)};
  form.is_float32 = form.role == "ffn_gate_inp";
  if (spec.pairs_neighbours && (form.role == "attn_q" || form.role == "attn_k"))
    form.rows = models::paired_rows(config.head_dim, config.rope.dim);
  if (form.role == "token_embd" && config.tie_embeddings && spec.needs_own_head)
    return {form, {.role = "output"}};
  return {form};
}

// All places of a source have one type. llama.cpp takes what is not a matrix only as F32.
Storage storage_for(const FileTensor& tensor, const std::vector<GgufTensor>& forms) {
  const auto is_float32 = [](const GgufTensor& form) { return form.is_float32 || form.to_file; };
  if (tensor.sizes.size() != 2 || std::ranges::any_of(forms, is_float32)) return Storage::kFloat32;
  return std::ranges::any_of(forms, &GgufTensor::is_transposed) ? Storage::kHalf : Storage::kAny;
}

std::vector<Place> places_of(const FileTensor& tensor, const GgufSpec& spec,
                             const ModelConfig& config) {
  int64_t layer = -1;
  std::string_view name = tensor.parameter;
  if (name.starts_with(kLayers)) {
    name.remove_prefix(kLayers.size());
    std::from_chars(name.data(), name.data() + name.size(), layer);
    name.remove_prefix(name.find('.') + 1);
  }
  const char* suffix = name.ends_with("bias") ? ".bias" : ".weight";
  if (name.ends_with(suffix)) name = name.substr(0, name.rfind('.'));

  const std::vector<GgufTensor> forms = forms_of(name, spec, config);
  std::vector<Place> places;
  for (const GgufTensor& form : forms) {
    Place place{.name = fmt::format("{}{}{}", layer < 0 ? "" : fmt::format("blk.{}.", layer),
                                    form.role, form.has_suffix ? suffix : ""),
                .form = form,
                .storage = storage_for(tensor, forms),
                .layer = layer,
                .sizes = form.sizes.empty() ? tensor.sizes : form.sizes,
                .sources = {tensor}};
    if (form.rows) {
      place.rows = form.rows(at::arange(tensor.sizes[0]));
      if (form.sizes.empty()) place.sizes[0] = place.rows.numel();
    }
    if (tensor.expert) place.sizes.insert(place.sizes.begin(), config.num_experts);
    TORCH_CHECK(!form.to_file == !form.from_file, place.name,
                " needs both to_file and from_file, or neither");
    places.push_back(std::move(place));
  }
  if (places.empty()) reject("llama.cpp has no place for {}", tensor.name);
  return places;
}

Tensor in_runs(const Tensor& x, const std::vector<int64_t>& order) {
  return x.unflatten(1, {std::ssize(order), -1});
}

}  // namespace

int64_t Place::unbroken_inputs() const {
  return sizes.back() / std::max<int64_t>(std::ssize(form.column_runs), 1);
}

Tensor Place::arrange(const Tensor& source) const {
  Tensor taken = rows.defined() ? source.index_select(0, rows.to(source.device())) : source;
  if (const auto& order = form.column_runs; !order.empty())
    taken = in_runs(taken, order).index_select(1, at::tensor(order).to(taken.device())).flatten(1);
  if (form.to_file) taken = form.to_file(taken);
  return (form.is_transposed ? taken.unflatten(0, {sizes[0], -1}).mT() : taken).contiguous();
}

void Place::restore(const Tensor& arranged, const Tensor& source) const {
  Tensor values = form.from_file ? form.from_file(arranged) : arranged;
  if (const auto& order = form.column_runs; !order.empty())
    values = in_runs(values, order).index_select(1, at::tensor(order).argsort()).flatten(1);
  if (rows.defined()) {
    const Tensor taken = form.is_transposed ? values.view(sizes).mT() : values;
    source.view({source.size(0), -1}).index_copy_(0, rows, taken.reshape({rows.numel(), -1}));
  } else {
    source.copy_((form.is_transposed ? values.view(sizes).mT() : values).reshape_as(source));
  }
}

std::vector<Place> place_tensors(const Layout& layout) {
  const GgufSpec spec = spec_of(layout.config);
  std::vector<Place> places;
  size_t first_of_parameter = 0;
  for (const FileTensor& tensor : layout.tensors) {
    if (tensor.expert > 0) {
      for (Place& place : std::span(places).subspan(first_of_parameter))
        place.sources.push_back(tensor);
      continue;
    }
    first_of_parameter = places.size();
    std::ranges::move(places_of(tensor, spec, layout.config), std::back_inserter(places));
  }
  std::ranges::stable_sort(places, {}, &Place::layer);
  return places;
}

Place place_of(const FileTensor& tensor, const ModelConfig& config) {
  return places_of(tensor, spec_of(config), config)[0];
}

}  // namespace switchyard::quantize::gguf
