#include "quantize/export/gguf/gguf_mix.h"

#include "base/log.h"
#include "formats/gguf_blocks.h"
#include "quantize/export/gguf/gguf_architecture.h"
#include "quantize/export/gguf/gguf_tensors.h"

namespace switchyard::quantize::gguf {
namespace {

using formats::GgufType;
using formats::kGgufF16;
using formats::kGgufQ41;
using formats::kGgufQ4K;
using formats::kGgufQ6K;
using formats::kGgufQ80;

// The first and last eighth of the layers, and every third between.
bool is_favoured(int64_t layer, int64_t count) {
  return layer < count / 8 || layer >= 7 * count / 8 || (layer - count / 8) % 3 == 2;
}

GgufType wanted_type(const Mix& mix, const Place& place, const models::ModelConfig& config,
                     bool counts_as_70b) {
  const std::string_view role = place.form.role;
  if (role == "output" || (role == "token_embd" && config.tie_embeddings))
    return mix.usual == kGgufQ80 ? kGgufQ80 : kGgufQ6K;
  const bool is_like_mixtral = config.num_experts == 8;
  if (is_like_mixtral && (role == "attn_k" || role == "attn_v")) return kGgufQ80;
  if (!mix.is_medium) return mix.usual;
  if (role == "attn_v" || role.starts_with("ffn_down")) {
    if (is_favoured(place.layer, config.num_layers)) return kGgufQ6K;
  }
  // llama-quantize gives these Q5_K.
  if ((is_like_mixtral && role == "attn_output") || (counts_as_70b && role == "attn_v"))
    return kGgufQ6K;
  return mix.usual;
}

// Q4_1 stands in for llama-quantize's Q5_0.
GgufType fitting_type(const GgufType& wanted, int64_t inputs) {
  if (inputs % wanted.block_weights == 0) return wanted;
  const GgufType narrow = wanted == kGgufQ4K ? kGgufQ41 : kGgufQ80;
  return inputs % narrow.block_weights == 0 ? narrow : kGgufF16;
}

}  // namespace

void apply_mix(const Mix& mix, Layout& layout) {
  layout.schemes.clear();
  if (mix.usual == kGgufF16) return;
  const bool counts_as_70b = spec_of(layout.config).counts_as_70b;
  std::map<std::string, std::vector<std::string>> names_by_fallback;
  for (const Place& place : place_tensors(layout)) {
    if (place.storage != Storage::kAny) continue;
    const GgufType wanted = wanted_type(mix, place, layout.config, counts_as_70b);
    const GgufType type = fitting_type(wanted, place.unbroken_inputs());
    if (type != wanted) {
      names_by_fallback[fmt::format("{} needs rows that {} divides, so {} takes its place",
                                    wanted.name, wanted.block_weights, type.name)]
          .push_back(place.name);
    }
    if (const std::optional<Scheme> scheme = formats::scheme_of(type)) {
      for (const FileTensor& source : place.sources) layout.schemes[source.name] = *scheme;
    }
  }
  for (const auto& [fallback, names] : names_by_fallback) {
    log::warn("{} in {}{}", fallback, names[0],
              names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "");
  }
}

}  // namespace switchyard::quantize::gguf
