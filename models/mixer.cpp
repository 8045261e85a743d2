#include "models/mixer.h"

#include "base/error.h"

namespace switchyard::models {
namespace {

[[noreturn]] void reject_isolated_documents(std::string_view mixer) {
  reject(
      "the data's documents are isolated, but {} would let them see each other; have it restart "
      "where Span::positions_BS is 0 and declare MixerSpec::isolates_documents, or in a job set "
      "data.isolate_documents to false",
      mixer);
}

// The cache of a mixer that keeps none of its own.
struct PastInputs {
  Span append(const Rope& rope) {
    return {cos.append(rope.cos.unsqueeze(0), 0)[0], sin.append(rope.sin.unsqueeze(0), 0)[0]};
  }

  History x;
  History cos;
  History sin;
};

// Unless documents are isolated, the sequences of a batch share one table.
Tensor gather_rope_table(const Tensor& table, const Span& span, const parallel::Axis& context) {
  return span.positions_BS.defined() ? parallel::gather_chunks(table, context)
                                     : parallel::gather_chunks(table.unsqueeze(0), context)[0];
}

}  // namespace

Tensor Mixer::forward(const Tensor& x_BSD, const Tensor& cos, const Tensor& sin,
                      const Tensor& positions_BS) const {
  return compute_and_check_isolation(x_BSD, {cos, sin, positions_BS});
}

Tensor Mixer::compute_and_check_isolation(const Tensor& x_BSD, const Span& span) const {
  Tensor y_BSD = compute(x_BSD, span);
  if (span.positions_BS.defined() && !isolates_documents_) reject_isolated_documents("a mixer");
  return y_BSD;
}

Tensor Mixer::run(const Tensor& x_BSD, const Span& span) const {
  Tensor y_BSD = compute_and_check_isolation(x_BSD, span);
  std::vector<Tensor> seen{x_BSD, span.cos, span.sin, span.positions_BS, y_BSD};
  std::erase_if(seen, [](const Tensor& x) { return !x.defined(); });
  finish_call(seen);
  return y_BSD;
}

Tensor Mixer::extend(const Tensor& x_BSD, const Rope& rope, LayerCache& cache,
                     const Tensor& keys_BSK) const {
  Tensor y_BSD;
  if (!cache.holds<PastInputs>()) {
    y_BSD =
        compute(x_BSD, {.cos = rope.cos, .sin = rope.sin, .cache = &cache, .keys_BSK = keys_BSK});
    if (!cache.is_empty()) return y_BSD;
  }
  auto& past = cache.state<PastInputs>();
  const Tensor all_BND = past.x.append(x_BSD, 0);
  const Span span = past.append(rope);
  return y_BSD.defined() ? y_BSD : compute(all_BND, span).slice(1, -x_BSD.size(1));
}

bool Mixer::has_split_parameters() {
  return std::ranges::any_of(named_parameters(), [](const nn::NamedParameter& parameter) {
    return parameter.slot->sharding() != nn::Sharding::kReplicated;
  });
}

std::unique_ptr<Mixer> make_mixer(const ModelConfig& config, const LayerConfig& layer,
                                  const parallel::SequenceSplit& split) {
  parallel::SequenceSplit own = split;
  if (!layer.mixer.splits_context) own.context = {};
  std::unique_ptr<Mixer> mixer = layer.mixer.make(config, layer, own);
  if (own.tensor.size() > 1 && !layer.mixer.splits_positions && !mixer->has_split_parameters()) {
    own.tensor = {};
    mixer = layer.mixer.make(config, layer, own);
  }
  TORCH_CHECK(mixer->split().size() == own.size(), "the mixer ", layer.mixer.name,
              " has split parameters or declares splits_context, so its constructor must pass the "
              "SequenceSplit on to Mixer's");
  mixer->isolates_documents_ = layer.mixer.isolates_documents;
  return mixer;
}

void require_isolation_of_documents(const ModelConfig& config) {
  if (config.make_attention) return;
  for (const LayerConfig& layer : config.layers) {
    if (!layer.mixer.isolates_documents) reject_isolated_documents("the mixer " + layer.mixer.name);
  }
}

// Each rank keeps only its own positions' results, so the ranks' gradients still add up to the
// whole.
Tensor run_mixer(const Mixer& mixer, const Tensor& x_BSD, const Span& span,
                 const parallel::SequenceSplit& split) {
  const parallel::SequenceSplit& inner = mixer.split();
  if (inner.size() == split.size()) return mixer.run(x_BSD, span);
  Span seen = span;
  if (inner.context.size() != split.context.size()) {
    seen.cos = gather_rope_table(span.cos, span, split.context);
    seen.sin = gather_rope_table(span.sin, span, split.context);
  }
  return split.own(inner.gather(mixer.run(inner.own(split.gather(x_BSD)), seen)));
}

}  // namespace switchyard::models
