#include "trainer/stages.h"

#include "kernels/pinned.h"
#include "parallel/tensor_parallel.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;
using compile::Tensors;
using parallel::Unit;

constexpr size_t kEmbeddingUnit = 0;

Tensor own_positions(int64_t seq_len, const parallel::Axis& context, at::Device device) {
  return parallel::own_chunks(at::arange(seq_len, device).unsqueeze(0), context)[0];
}

parallel::DispatchLimits dispatch_limits(const Job& job, const parallel::Group& experts) {
  const int64_t chunks =
      job.parallelism.expert_chunks.value_or(experts.works_in_background() ? 2 : 1);
  return {job.moe.max_rows_per_round, job.moe.capacity_factor, experts.communicates() ? chunks : 1};
}

}  // namespace

Stages::Stages(const Inputs& inputs, const parallel::Mesh& mesh, bool fills_weights)
    : inputs_(inputs),
      mesh_(mesh),
      compute_in_(at::TensorOptions(inputs.compute_dtype).device(inputs.device)),
      schedule_(inputs.job.parallelism, inputs.local_batch_size / inputs.microbatch_size),
      model_(inputs.config, mesh.sequence),
      runner_(inputs.config),
      loss_("loss", &models::LanguageModel::loss, inputs.job.compile.region_options("loss")),
      rope_(inputs.config,
            own_positions(inputs.job.training.seq_len, mesh.sequence.context, inputs.device)),
      weights_(parallelize()) {
  if (inputs.job.moe.load_balance_coeff.value_or(0) > 0) {
    runner_.expert_bias_LE = at::zeros({inputs.config.num_layers, inputs.config.num_experts},
                                       compute_in_.dtype(at::kFloat));
  }
  if (!fills_weights) return;
  if (inputs.weights) {
    inputs.weights->load_into(weights_.pieces());
  } else {
    models::initialize_weights(inputs.config, weights_.pieces(), inputs.job.debug.seed);
  }
}

// Everything that changes how the model runs, in the order it applies.
parallel::ShardedWeights Stages::parallelize() {
  const Job& job = inputs_.job;
  job.optimizer.apply_freeze(model_);
  parallel::shard_matrices(model_, mesh_.sequence.tensor);
  parallel::shard_experts(model_, mesh_.expert);
  runner_.dispatcher = parallel::TokenDispatcher(
      inputs_.config.num_experts, mesh_.expert, dispatch_limits(job, mesh_.expert), mesh_.sequence);

  runner_.checkpoint_every = job.activation_checkpoint.every_nth_block();

  compile::RegionOptions options = job.compile.region_options("model");
  options.recompute = job.activation_checkpoint.within_regions();
  runner_.regions = models::BlockRegions(options);
  runner_.mark_routed_tokens = job.compile.mark_routed_tokens;

  return {list_units(), mesh_, compute_in_, job.parallelism.reshards()};
}

// Earlier stages take any extra layers, since the last has the head.
std::pair<int64_t, int64_t> Stages::layers_of(int64_t stage) const {
  const int64_t each = inputs_.config.num_layers / schedule_.num_stages();
  const int64_t extra = inputs_.config.num_layers % schedule_.num_stages();
  const auto first = [&](int64_t s) { return s * each + std::min(s, extra); };
  return {first(stage), first(stage + 1)};
}

// Parameters of other ranks' stages are in no unit, and stay unallocated.
std::vector<Unit> Stages::list_units() {
  const parallel::Group& pipeline = mesh_.pipeline;
  const bool has_head = pipeline.rank() == pipeline.size() - 1;
  const bool tied = inputs_.config.tie_embeddings;
  std::vector<Unit> units;
  if (pipeline.rank() == 0 || (has_head && tied))
    units.push_back({model_.embedding_parameters(), /*is_lookup=*/true, tied});
  for (int64_t stage = pipeline.rank(); stage < schedule_.num_stages(); stage += pipeline.size()) {
    for (auto [layer, end] = layers_of(stage); layer < end; ++layer) {
      block_units_[layer] = units.size();
      units.push_back({model_.block_parameters(layer)});
    }
  }
  if (has_head) {
    if (tied) head_units_.push_back(kEmbeddingUnit);
    head_units_.push_back(units.size());
    units.push_back({model_.head_parameters()});
  }
  return units;
}

Totals Stages::run(const std::vector<data::Batch>& microbatches,
                   const std::optional<LossWeights>& weights) {
  const at::AutoGradMode gradients(weights.has_value());
  const models::ModelConfig& config = inputs_.config;
  const auto zero = [&] { return at::zeros({}, compute_in_.dtype(at::kDouble)); };
  Totals totals{zero(), zero(), zero(),
                at::zeros({config.num_layers, config.num_experts}, compute_in_.dtype(at::kLong))};
  parallel::StageWork work{
      .forward =
          [&](const parallel::Pass& pass, const Tensor& x_BSD) {
            return forward(pass.stage, x_BSD, microbatches[pass.microbatch], weights, totals);
          },
      .make_buffer =
          [&] {
            const int64_t positions = inputs_.job.training.seq_len / mesh_.sequence.size();
            return at::empty({inputs_.microbatch_size, positions, config.hidden_size}, compute_in_);
          }};
  if (weights) {
    work.backward = std::bind_front(&parallel::ShardedWeights::backward, &weights_);
    weights_.begin_step();
  }
  parallel::run_pipeline(schedule_, mesh_.pipeline, std::ssize(microbatches), work);
  if (weights) weights_.finish_step();
  return totals;
}

parallel::StageWork::Result Stages::forward(int64_t stage, Tensor x_BSD, const data::Batch& batch,
                                            const std::optional<LossWeights>& weights,
                                            Totals& totals) {
  const auto own = [&](const Tensor& x_BS) {
    return parallel::own_chunks(x_BS, mesh_.sequence.context);
  };
  if (stage == 0) {
    x_BSD = weights_.run({kEmbeddingUnit},
                         [&] { return Tensors{model_.embed(own(batch.inputs_BS))}; })[0];
  }
  const Tensor& positions_BS = batch.positions_BS;
  const models::Rope rope =
      positions_BS.defined()
          ? models::Rope(inputs_.config, own(kernels::queue_copy(positions_BS, inputs_.device)))
          : rope_;
  const Tensor is_token_BS =
      batch.is_token_BS.defined() ? mesh_.sequence.own(batch.is_token_BS) : Tensor();
  Tensors aux_losses;
  for (auto [layer, end] = layers_of(stage); layer < end; ++layer) {
    const Tensors results = weights_.run({block_units_.at(layer)}, [&] {
      const models::BlockOutput out =
          model_.blocks()[layer]->forward(x_BSD, rope, runner_, positions_BS, is_token_BS);
      totals.load_LE[layer] += out.load_E;
      totals.dropped += out.dropped;
      return Tensors{out.x_BSD, out.aux_loss};
    });
    x_BSD = results[0];
    aux_losses.push_back(results[1]);
  }
  const Tensor aux_loss = at::stack(aux_losses).sum() / inputs_.config.num_layers;
  totals.aux_loss += aux_loss.detach();
  const Tensor balancing = weights ? aux_loss * weights->aux_loss : Tensor();
  if (stage < schedule_.num_stages() - 1) return {x_BSD, balancing};

  const Tensor loss =
      weights_.run(head_units_, [&] { return loss_(model_, {x_BSD, own(batch.labels_BS)}); })[0];
  totals.loss += loss.detach();
  return {{}, weights ? loss * weights->loss + balancing : Tensor()};
}

std::vector<compile::RegionReport> Stages::reports() const {
  std::vector<compile::RegionReport> all = runner_.regions.reports();
  std::ranges::move(loss_.reports(), std::back_inserter(all));
  return all;
}

}  // namespace switchyard::trainer
