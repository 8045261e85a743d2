#include "trainer/stages.h"

#include "kernels/gpu/pinned.h"
#include "parallel/tensor_parallel.h"
#include "trainer/job/job_model.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;
using compile::Tensors;
using parallel::Unit;

constexpr size_t kEmbeddingUnit = 0;

bool is_trained(const std::vector<nn::NamedParameter>& parameters) {
  return !std::ranges::all_of(parameters, &nn::Parameter::is_frozen, &nn::NamedParameter::slot);
}

Tensor own_positions(int64_t seq_len, const parallel::Axis& context, at::Device device) {
  return parallel::own_chunks(at::arange(seq_len, device).unsqueeze(0), context)[0];
}

parallel::DispatchLimits dispatch_limits(const Job& job, const parallel::Group& experts,
                                         bool is_training) {
  const int64_t chunks =
      job.parallelism.expert_chunks.value_or(experts.works_in_background() ? 2 : 1);
  return {job.moe.max_rows_per_round, is_training ? job.moe.capacity_factor : std::nullopt,
          experts.communicates() ? chunks : 1};
}

}  // namespace

Stages::Stages(const Inputs& inputs, const parallel::Mesh& mesh, bool fills_weights)
    : inputs_(inputs),
      mesh_(mesh),
      compute_in_(at::TensorOptions(inputs.compute_dtype).device(inputs.device)),
      schedule_(inputs.job.parallelism, inputs.local_batch_size / inputs.microbatch_size),
      model_(build_job_model(inputs.job, inputs.config, mesh.sequence)),
      balancer_(inputs, *model_),
      runner_(inputs.config),
      embed_("embedding", &models::LanguageModel::embed,
             inputs.job.compile.region_options("model")),
      prediction_input_("prediction_input", &models::LanguageModel::prediction_input,
                        inputs.job.compile.region_options("model")),
      head_(*model_, mesh.sequence, inputs.job.compile.region_options("loss")),
      objective_(inputs.job.objectives.at(inputs.job.training.objective)),
      terms_(objective_()),
      rope_(inputs.config,
            own_positions(inputs.job.training.seq_len, mesh.sequence.context, inputs.device)),
      weights_(parallelize()),
      pieces_(weights_.pieces()),
      first_trained_stage_(find_first_trained_stage()) {
  const bool is_first_copy = mesh.whole_shards.rank() == 0 && mesh.replicas.rank() == 0;
  for (const auto& [layer, unit] : block_units_)
    std::ranges::move(balancer_.hold(layer, is_first_copy), std::back_inserter(pieces_));
  if (!head_units_.empty()) objective_().start(inputs);
  if (!fills_weights && !inputs.job.lora.is_on()) return;
  if (inputs.weights) {
    inputs.weights->load_into(pieces_, inputs.job.debug.seed);
  } else {
    models::initialize_weights(inputs.config, pieces_, inputs.job.debug.seed);
  }
  if (inputs.adapter) inputs.adapter->tensors.load_into(*model_, pieces_, inputs.job.lora);
}

// Everything that changes how the model runs, in the order it applies.
parallel::ShardedWeights Stages::parallelize() {
  const Job& job = inputs_.job;
  job.optimizer.apply_freeze(*model_);
  parallel::shard_matrices(*model_, mesh_.sequence.tensor);
  parallel::shard_experts(*model_, mesh_.expert);
  runner_.recompute_every = job.activation_checkpoint.every_nth_block();

  compile::RegionOptions options = job.compile.region_options("model");
  options.recompute = job.activation_checkpoint.within_regions();
  runner_.regions = models::BlockRegions(options);
  runner_.mark_routed_tokens = job.compile.mark_routed_tokens;
  runner_.with_weights = [this](int64_t layer, const std::function<Tensors()>& forward) {
    // The prediction block is in the head's unit, which is already gathered.
    if (layer == inputs_.config.num_layers) return forward();
    return weights_.run({block_units_.at(layer)}, forward);
  };

  return {list_units(), mesh_, compute_in_, job.parallelism.reshards()};
}

int64_t Stages::find_first_trained_stage() {
  if (is_trained(model_->embedding_parameters())) return 0;
  int64_t layer = 0;
  while (layer + 1 < inputs_.config.num_layers && !is_trained(model_->block_parameters(layer)))
    ++layer;
  int64_t stage = 0;
  while (layers_of(stage).end <= layer) ++stage;
  return stage;
}

// Parameters of other ranks' stages are in no unit, and stay unallocated.
std::vector<Unit> Stages::list_units() {
  const parallel::Group& pipeline = mesh_.pipeline;
  const bool has_head = pipeline.rank() == pipeline.size() - 1;
  const bool tied = inputs_.config.ends_with_embedding();
  std::vector<Unit> units;
  if (pipeline.rank() == 0 || (has_head && tied))
    units.push_back({model_->embedding_parameters(), /*is_lookup=*/true, tied});
  const auto add_block = [&](int64_t layer) {
    block_units_[layer] = units.size() - 1;
    std::ranges::copy_if(model_->block_parameters(layer),
                         std::back_inserter(units.back().parameters),
                         [](const auto& each) { return !each.slot->is_state(); });
  };
  for (const int64_t stage : schedule_.stages_of(pipeline.rank())) {
    for (auto [layer, end] = layers_of(stage); layer < end; ++layer) {
      units.emplace_back();
      add_block(layer);
    }
  }
  if (has_head) {
    if (tied) head_units_.push_back(kEmbeddingUnit);
    head_units_.push_back(units.size());
    units.push_back({model_->head_parameters()});
    if (inputs_.config.has_prediction_layer()) add_block(inputs_.config.num_layers);
  }
  for (Unit& unit : units) unit.rounds_frozen = inputs_.job.lora.is_on();
  return units;
}

// Validation sees the model as it will be saved: it drops no token, and has no bias for which its
// files have no place.
void Stages::set_training(bool is_training) {
  if (std::exchange(is_training_, is_training) == is_training) return;
  runner_.dispatcher = parallel::TokenDispatcher(
      inputs_.config.num_experts, mesh_.expert,
      dispatch_limits(inputs_.job, mesh_.expert, is_training), mesh_.sequence);
  runner_.expert_bias_LE = is_training ? balancer_.expert_bias() : Tensor();
}

Totals Stages::run(const std::vector<data::Batch>& microbatches,
                   const std::optional<Counts>& counts) {
  set_training(counts.has_value());
  BatchPass plan{counts};
  // Unless one forward sees it all, a backward would start before the load was known.
  if (counts && balancer_.needs_whole_load() &&
      (microbatches.size() > 1 || schedule_.num_stages() > 1))
    plan.whole_load_LE = mesh_.all.all_sum(run_pass(microbatches, {.only_routes = true}).load_LE);
  return run_pass(microbatches, plan);
}

Totals Stages::run_pass(const std::vector<data::Batch>& microbatches, const BatchPass& plan) {
  const at::AutoGradMode gradients(plan.counts.has_value());
  const models::ModelConfig& config = inputs_.config;
  const at::TensorOptions doubles = compute_in_.dtype(at::kDouble);
  Totals totals{
      at::zeros({terms_.size()}, doubles), at::zeros({}, doubles),
      at::zeros({std::ssize(config.layers), balancer_.num_sums()}, doubles),
      at::zeros({std::ssize(config.layers), config.num_experts}, compute_in_.dtype(at::kLong))};
  parallel::StageWork work{
      .forward =
          [&](const parallel::Pass& pass, const Tensor& x_BSD) {
            return forward(pass.stage, x_BSD, microbatches[pass.microbatch], plan, totals);
          },
      .make_buffer =
          [&] {
            const int64_t positions = inputs_.job.training.seq_len / mesh_.sequence.size();
            return at::empty({inputs_.microbatch_size, positions, config.hidden_size}, compute_in_);
          }};
  if (plan.counts) {
    work.backward = std::bind_front(&parallel::ShardedWeights::backward, &weights_);
    work.first_trained_stage = first_trained_stage_;
    weights_.begin_step();
  }
  parallel::run_pipeline(schedule_, mesh_.pipeline, std::ssize(microbatches), work);
  if (plan.counts) weights_.finish_step();
  return totals;
}

parallel::StageWork::Result Stages::forward(int64_t stage, Tensor x_BSD, const data::Batch& batch,
                                            const BatchPass& plan, Totals& totals) {
  const auto own = [&](const Tensor& x_BS) {
    return parallel::own_chunks(x_BS, mesh_.sequence.context);
  };
  if (stage == 0) {
    x_BSD = weights_.run({kEmbeddingUnit}, [&] { return Tensors{embed(batch.inputs_BS)}; })[0];
    // The first block then shares the others' graphs, at the price of one unused gradient.
    if (plan.counts && !x_BSD.requires_grad() && inputs_.job.lora.is_on() &&
        is_trained(model_->block_parameters(0)))
      x_BSD = x_BSD.detach().requires_grad_();
  }
  const Tensor& positions_BS = batch.positions_BS;
  const models::Rope rope =
      positions_BS.defined()
          ? models::Rope(inputs_.config, own(kernels::queue_copy(positions_BS, inputs_.device)))
          : rope_;
  const Tensor is_token_BS =
      batch.is_token_BS.defined() ? mesh_.sequence.own(batch.is_token_BS) : Tensor();
  const models::BlockContext context{rope, positions_BS, is_token_BS};
  auto result = run_layers(layers_of(stage), std::move(x_BSD), context, plan, totals);
  if (stage < schedule_.num_stages() - 1) return result;
  if (plan.only_routes && !inputs_.config.has_prediction_layer()) return {};
  const Tensor loss = objective_loss(result.x, batch, context, plan, totals);
  return {{}, plan.counts ? loss + result.loss : Tensor()};
}

Tensor Stages::embed(const Tensor& ids_BS) {
  return embed_(*model_, parallel::own_chunks(ids_BS, mesh_.sequence.context));
}

parallel::StageWork::Result Stages::run_layers(parallel::LayerRange layers, Tensor x_BSD,
                                               const models::BlockContext& context,
                                               const BatchPass& plan, Totals& totals) {
  const auto [first, end] = layers;
  const models::Decoded decoded =
      model_->run_blocks(std::move(x_BSD), context, runner_, first, end);
  Tensors sums(end - first, at::zeros({balancer_.num_sums()}, compute_in_.dtype(at::kFloat)));
  for (const models::RoutingStats& routing : decoded.routing) {
    sums[routing.layer - first] = routing.sums_N;
    totals.sums_LN[routing.layer] += routing.sums_N.detach();
    totals.load_LE[routing.layer] += routing.load_E;
    totals.dropped += routing.dropped;
  }
  return {decoded.x_BSD, routing_loss(layers, at::stack(sums), plan, totals)};
}

// This microbatch's and this rank's part of the objective, with the routing loss of a prediction
// layer. Undefined without gradients.
Tensor Stages::objective_loss(const Tensor& x_BSD, const data::Batch& batch,
                              const models::BlockContext& context, const BatchPass& plan,
                              Totals& totals) {
  return weights_.run(head_units_, [&]() -> Tensors {
    parallel::StageWork::Result ahead;
    if (const int64_t layer = inputs_.config.num_layers; inputs_.config.has_prediction_layer()) {
      // A sequence's last position has no label for that layer, so any token will do there.
      const Tensor joined_BSD =
          prediction_input_(*model_, {x_BSD, embed(batch.inputs_BS.roll(-1, 1))});
      ahead = run_layers({layer, layer + 1}, joined_BSD, context, plan, totals);
    }
    if (plan.only_routes) return {Tensor()};
    const Tensors sums = terms_.sums(Predictions(head_, x_BSD, ahead.x), batch);
    for (int64_t k = 0; k < terms_.size(); ++k) totals.terms_K[k] += sums[k].detach();
    if (!plan.counts) return {Tensor()};
    const Tensor loss = terms_.loss(sums, plan.counts->items_K);
    return {ahead.loss.defined() ? loss + ahead.loss : loss};
  })[0];
}

Tensor Stages::routing_loss(parallel::LayerRange layers, const Tensor& sums_LN,
                            const BatchPass& plan, const Totals& totals) const {
  if (!plan.counts) return {};
  if (inputs_.config.num_experts == 0) return at::zeros({}, sums_LN.options());
  Tensor load_LE;
  if (balancer_.needs_whole_load()) {
    const auto [first, end] = layers;
    load_LE = plan.whole_load_LE.defined() ? plan.whole_load_LE
                                           : mesh_.all.all_sum(totals.load_LE.clone());
    load_LE = load_LE.slice(0, first, end);
  }
  return balancer_.weighted_sum(balancer_.losses(sums_LN, load_LE, plan.counts->tokens));
}

std::vector<compile::RegionReport> Stages::reports() const {
  return compile::joined(
      {runner_.regions.reports(), embed_.reports(), prediction_input_.reports(), head_.reports()});
}

}  // namespace switchyard::trainer
