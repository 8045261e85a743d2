// The part of a layer through which a token sees earlier ones: attention, a convolution or a
// recurrence. A MixerSpec puts one into a model.
#pragma once

#include "models/kv_cache.h"
#include "models/layers/layers.h"
#include "models/layers/rope.h"

namespace switchyard::models {

// The positions that one call of a mixer works on.
struct Span {
  Tensor cos;  // RoPE's tables.
  Tensor sin;
  // Defined if documents are isolated: each token's position in its document. It is on the host,
  // and covers whole sequences.
  Tensor positions_BS;
  LayerCache* cache = nullptr;  // Of the positions before these, while generating.
  Tensor keys_BSK;              // For a mixer with a KeySelection, unless all keys are selected.
};

class Mixer : public nn::Layer<Mixer> {
 public:
  Tensor forward(const Tensor& x_BSD, const Tensor& cos, const Tensor& sin,
                 const Tensor& positions_BS = {}) const;
  // The same with all of a span, and with the hooks.
  Tensor run(const Tensor& x_BSD, const Span& span) const;
  // For the positions that follow those in `cache`, and join them. A mixer that puts nothing into
  // its cache is run on all positions so far.
  Tensor extend(const Tensor& x_BSD, const Rope& rope, LayerCache& cache,
                const Tensor& keys_BSK = {}) const;
  // For a mixer with a KeySelection of its own: Span::keys_BSK, which may be undefined. It runs
  // before compute(), eagerly and without gradients, and is never recomputed.
  virtual Tensor select(const Tensor& /*x_BSD*/, const Span& /*span*/) const { return {}; }

  // Whether tensor parallelism splits any of its parameters.
  bool has_split_parameters();
  // The ranks that share a sequence within compute().
  const parallel::SequenceSplit& split() const { return split_; }

 protected:
  explicit Mixer(parallel::SequenceSplit split = {}) : split_(std::move(split)) {}

  // With split parameters, compute() takes and returns this rank's run of the positions. It gathers
  // them over this axis, and `cos` and `sin` are for what it gathers.
  const parallel::Axis& tensor() const { return split_.tensor; }
  // For a call that keeps documents apart, whatever the spec declares.
  void note_isolated_documents() const { isolates_documents_ = true; }

 private:
  friend std::unique_ptr<Mixer> make_mixer(const ModelConfig&, const LayerConfig&,
                                           const parallel::SequenceSplit&);

  Tensor compute_and_check_isolation(const Tensor& x_BSD, const Span& span) const;
  // From [B, S, D] to the same. A position's result must not depend on later ones.
  virtual Tensor compute(const Tensor& x_BSD, const Span& span) const = 0;

  parallel::SequenceSplit split_;
  mutable bool isolates_documents_ = false;
};

// The layer's mixer, with as much of `split` as it can work under.
std::unique_ptr<Mixer> make_mixer(const ModelConfig& config, const LayerConfig& layer,
                                  const parallel::SequenceSplit& split);

// Refuses a model that is known to let isolated documents see each other. Whether an attention from
// ModelConfig::make_attention keeps them apart shows only when it runs.
void require_isolation_of_documents(const ModelConfig& config);

// Calls `mixer` from and to this rank's positions of `split`, gathering those that it needs.
Tensor run_mixer(const Mixer& mixer, const Tensor& x_BSD, const Span& span,
                 const parallel::SequenceSplit& split);

}  // namespace switchyard::models
