#include "trainer/plan/estimate.h"

#include "kernels/cpu/simd_dtypes.h"
#include "kernels/loss.h"
#include "parallel/communicators.h"
#include "trainer/checkpoint/state.h"
#include "trainer/job/job_model.h"

namespace switchyard::trainer {
namespace {

using parallel::Degrees;

// Code and libraries on a CPU, and on a GPU the CUDA context with the libraries' kernels.
constexpr double kProgramOnCpu = 190 << 20;
constexpr double kProgramOnGpu = 2000 << 20;

double sent_share(int64_t ranks) { return 1 - 1.0 / static_cast<double>(ranks); }

// The share of a block's forward that is run twice.
double repeated_share(const CheckpointingSettings& settings) {
  if (const int64_t nth = settings.every_nth_block(); nth > 0)
    return 1.0 / static_cast<double>(nth);
  if (settings.mode == CheckpointingSettings::Mode::kMemoryBudget)
    return std::pow(1 - settings.memory_budget, 3);
  return settings.mode == CheckpointingSettings::Mode::kNone ? 0 : 0.1;
}

}  // namespace

double Estimator::Part::used(const Degrees& layout) const {
  return whole + matrices / layout.tensor + experts / layout.expert;
}

int64_t Estimator::Part::mixer_copies(const Degrees& layout) const {
  return (mixer_spec->splits_context ? 1 : layout.context) *
         (mixer_splits_tensor ? 1 : layout.tensor);
}

int64_t Estimator::Part::exchanged(int64_t hidden_size) const {
  return mixer_spec->splits_context ? mixer_spec->cost.exchanged : hidden_size;
}

Estimator::Estimator(const Job& job, const models::ModelConfig& config, int64_t ranks, bool on_gpus,
                     at::ScalarType compute_dtype, int64_t ranks_per_node)
    : job_(job),
      config_(config),
      ranks_(ranks),
      ranks_per_node_(ranks_per_node),
      on_gpus_(on_gpus),
      bytes_(static_cast<double>(at::elementSize(compute_dtype))),
      flops_per_step_(config.flops_per_token(job.training.seq_len) *
                      static_cast<double>(job.training.global_batch_size * job.training.seq_len)),
      objective_bytes_(bytes_held_by_objective(job, bytes_)) {
  const auto shapes = build_job_model(job, config);
  embedding_ = measure(shapes->embedding_parameters());
  head_ = measure(shapes->head_parameters());
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    count_activations(blocks_.emplace_back(measure(shapes->block_parameters(layer))),
                      *shapes->blocks()[layer], config.layers[layer]);
  }
}

Estimator::Part Estimator::measure(const std::vector<nn::NamedParameter>& parameters) const {
  using enum OptimizerSettings::Method;
  Part part;
  for (const nn::NamedParameter& parameter : parameters) {
    if (parameter.slot->is_state()) continue;
    const auto count = static_cast<double>((*parameter.slot)->numel());
    const nn::Sharding sharding = parameter.slot->sharding();
    (sharding == nn::Sharding::kReplicated ? part.whole
     : sharding == nn::Sharding::kByExpert ? part.experts
                                           : part.matrices) += count;
    const auto method = job_.optimizer.method(parameter);
    part.trained += method == kNone ? 0 : count;
    part.base += method == kNone && job_.lora.is_on() ? count : 0;
    part.moments += method == kNone ? 0 : (method == kMuon ? count : 2 * count);
    part.has_muon |= method == kMuon;
  }
  return part;
}

void Estimator::count_activations(Part& part, const models::Block& block,
                                  const models::LayerConfig& layer) const {
  const models::ModelConfig& c = config_;
  part.mixer_spec = &layer.mixer;
  part.mixer_splits_tensor = layer.mixer.splits_positions || block.mixer().has_split_parameters();
  part.mixer.products = layer.mixer.cost.saved_costly;
  part.mixer.others = layer.mixer.cost.saved_cheap;
  for (const auto& [name, linear] : models::linear_layers(block.mixer()))
    part.mixer.products += linear->weight->size(0);

  part.mixer.others += layer.mixer.selection.count * static_cast<double>(sizeof(int32_t)) / bytes_;

  const bool is_eager = !job_.compile.region_options("model").enable;
  const auto add_mlp = [&](Saved& saved, int64_t hidden) {
    saved.products += 2 * hidden;
    saved.others += is_eager ? 3 * hidden : (hidden > c.hidden_size ? 0 : hidden);
  };
  part.own.others = (is_eager ? 7 : 3) * c.hidden_size;
  add_mlp(part.own, layer.has_experts ? c.shared_size : c.dense_size);
  if (!layer.has_experts) return;
  part.repeats_combine = !layer.norms.mlp_output.empty();
  part.own.others += 2 * c.num_experts;
  add_mlp(part.routed, c.top_k * c.expert_size);
  // Only the compiler keeps tokens from being copied for each of their experts.
  if (on_gpus_ || is_eager || (bytes_ < 4 && !kernels::suits_simd(at::kBFloat16)))
    part.routed.others += c.top_k * c.hidden_size;
}

double Estimator::tokens_per_pass(const Arrangement& arrangement) const {
  return static_cast<double>(arrangement.microbatch_size() * job_.training.seq_len) /
         (arrangement.layout.context * arrangement.layout.tensor);
}

// Of a pass's rows, the share that reaches the experts at once. Below 1, they save nothing.
double Estimator::share_per_round(const Arrangement& arrangement) const {
  if (!job_.moe.max_rows_per_round) return 1;
  return std::min(1.0,
                  *job_.moe.max_rows_per_round / (tokens_per_pass(arrangement) * config_.top_k));
}

int64_t Estimator::shards(const Degrees& layout) const {
  return ranks_ / (layout.replicate * layout.pipeline);
}

int64_t Estimator::passes(const Arrangement& arrangement) const {
  return job_.training.global_batch_size / arrangement.layout.data(ranks_) /
         arrangement.microbatch_size();
}

// The weights that a rank computes with, and must gather.
double Estimator::sharded(const Part& part, const Degrees& layout) const {
  const int64_t all = shards(layout);
  return (all > 1 ? part.whole : 0) + (all > layout.tensor ? part.matrices / layout.tensor : 0) +
         (all > layout.expert ? part.experts / layout.expert : 0);
}

// The ranks that a token goes to, its own among them.
double Estimator::exchanged_per_token(const Degrees& layout) const {
  return layout.expert * (1 - std::pow(sent_share(layout.expert), config_.top_k));
}

// `rank` counts along the pipeline.
std::vector<const Estimator::Part*> Estimator::parts_of(const Arrangement& arrangement,
                                                        int64_t rank) const {
  const parallel::PipelineSchedule schedule = arrangement.schedule();
  const bool is_last = rank == arrangement.layout.pipeline - 1;
  const std::vector<int64_t> dependent = config_.dependent_layers(job_.training.seq_len);
  std::vector<const Part*> parts;
  if (rank == 0 || (is_last && config_.ends_with_embedding())) parts.push_back(&embedding_);
  for (const int64_t stage : schedule.stages_of(rank)) {
    for (auto [layer, end] = schedule.layers_of(stage, config_.num_layers, dependent); layer < end;
         ++layer)
      parts.push_back(&blocks_[layer]);
  }
  if (is_last && config_.has_prediction_layer()) parts.push_back(&blocks_.back());
  if (is_last) parts.push_back(&head_);
  return parts;
}

void Estimator::add_weights(Footprint& memory, const Degrees& layout,
                            const std::vector<const Part*>& parts) const {
  double most = 0;
  for (const Part* part : parts) {
    const double mastered = part->share_with_masters();
    memory.weights += (4 * part->all() - (4 - bytes_) * part->base) / shards(layout);
    memory.gradients += 4 * part->trained / shards(layout);
    memory.optimizer += 4 * part->moments / shards(layout);
    const double gathered = sharded(*part, layout);
    if (bytes_ < 4) memory.in_transit += mastered * bytes_ * (part->used(layout) - gathered);
    if (!layout.reshards())
      memory.in_transit += (bytes_ + (part->trained > 0 ? 4 * mastered : 0)) * gathered;
    // This block and the next, and the gradients of this one and the last.
    most =
        std::max(most, gathered * (layout.reshards() ? 2 * bytes_ + 8 * mastered : 4 * mastered));
  }
  memory.in_transit += most;
}

double Estimator::nccl_bytes(const Degrees& layout) const {
  if (!on_gpus_) return 0;
  const bool has_muon = std::ranges::any_of(blocks_, &Part::has_muon);
  int64_t bytes = 0;
  for (const auto& communicator : parallel::list_communicators(layout, ranks_, has_muon))
    bytes += communicator.buffer_bytes(ranks_per_node_);
  return static_cast<double>(bytes);
}

double Estimator::saved_per_token(const Part& block, const Arrangement& arrangement) const {
  const Degrees& layout = arrangement.layout;
  const CheckpointingSettings& settings = arrangement.checkpointing;
  const auto input = static_cast<double>(config_.hidden_size);
  double kept = (layout.tensor - 1) * input;
  const Saved routed = share_per_round(arrangement) < 1 ? Saved() : block.routed;
  if (routed.products > 0 && layout.expert > 1) kept += exchanged_per_token(layout) * input;
  kept += (layout.context - 1) * block.exchanged(config_.hidden_size);
  const int64_t copies = block.mixer_copies(layout);
  const double all = copies * block.mixer.all() + block.own.all() + routed.all() + kept;
  if (const int64_t nth = settings.every_nth_block(); nth > 0) return all + (input - all) / nth;
  if (settings.mode == CheckpointingSettings::Mode::kNone) return all;
  const double least = 2 * input + kept;
  if (settings.mode == CheckpointingSettings::Mode::kSelective)
    return least + copies * block.mixer.products + block.own.products + routed.products;
  return least + settings.memory_budget * (all - least);
}

Footprint Estimator::memory_of_rank(const Arrangement& arrangement, int64_t rank) const {
  const Degrees& layout = arrangement.layout;
  const std::vector<const Part*> parts = parts_of(arrangement, rank);
  Footprint memory{.program = on_gpus_ ? kProgramOnGpu : kProgramOnCpu};
  add_weights(memory, layout, parts);
  if (rank == layout.pipeline - 1) memory.weights += objective_bytes_;

  const double tokens = tokens_per_pass(arrangement);
  const double in_flight = std::min<double>(
      static_cast<double>(arrangement.schedule().depth(rank)) / layout.stages_per_rank(),
      passes(arrangement));

  Arrangement unsaved = arrangement;
  unsaved.checkpointing.mode = CheckpointingSettings::Mode::kNone;
  // In a step of one pass, an unsharded gradient has no memory until its backward comes.
  const auto late_gradients = [&](const Part& part) {
    const bool is_late = passes(arrangement) == 1 && part.trained > 0;
    return is_late ? 4 * part.share_with_masters() * (part.used(layout) - sharded(part, layout))
                   : 0;
  };
  double reused = 0;  // Activation memory that those gradients take over in the backward pass.
  for (const Part* part : parts) {
    double temporary = 0;
    if (part == &embedding_ || part == &head_) {
      const double rows = static_cast<double>(config_.vocab_size) / layout.tensor;
      const auto chunk =
          static_cast<double>(kernels::head_chunk(config_.vocab_size / layout.tensor, !on_gpus_));
      temporary = 2 * bytes_ * tokens * config_.hidden_size;
      if (part == &head_) {
        temporary += 4 * head_.share_with_masters() * rows * config_.hidden_size +
                     (on_gpus_ ? bytes_ : 4) * rows * std::min(chunk, tokens * layout.tensor) -
                     late_gradients(head_);
        if (parts.front() == &embedding_) temporary -= late_gradients(embedding_);
      }
    } else {
      const double saved = saved_per_token(*part, arrangement);
      memory.activations += bytes_ * tokens * in_flight * saved;
      reused += std::min(late_gradients(*part), bytes_ * tokens * saved);
      temporary = bytes_ * tokens * (1.5 * saved_per_token(*part, unsaved) - saved);
      if (const double share = share_per_round(arrangement); share < 1)
        temporary += bytes_ * tokens * 1.5 * share * part->routed.all();
      if (on_gpus_) temporary += tokens * static_cast<double>(part->mixer_spec->cost.gpu_workspace);
      // A GPU's grouped matmul rounds the experts' gradients before they are added up.
      if (on_gpus_ && bytes_ < 4)
        temporary += bytes_ * part->share_with_masters() * part->experts / layout.expert;
      // A GPU multiplies by a joined copy of the gate and up weights: two thirds of an MLP.
      if (on_gpus_) temporary += bytes_ * part->used(layout) * 2 / 3;
    }
    memory.temporary = std::max(memory.temporary, temporary);
  }
  memory.activations -= reused * (1 - 1.0 / static_cast<double>(config_.num_layers));
  if (job_.checkpoint.enable && job_.checkpoint.is_async() && !on_gpus_)
    memory.temporary += 4 * saved_elements(arrangement, rank);
  return memory;
}

double Estimator::saved_elements(const Arrangement& arrangement, int64_t rank) const {
  double elements = 0;
  for (const Part* part : parts_of(arrangement, rank))
    elements += part->all() - part->base + part->moments;
  return elements / shards(arrangement.layout);
}

Footprint Estimator::memory(const Arrangement& arrangement) const {
  Footprint most;
  for (int64_t rank = 0; rank < arrangement.layout.pipeline; ++rank) {
    if (const Footprint own = memory_of_rank(arrangement, rank); own.total() > most.total())
      most = own;
  }
  most.nccl = nccl_bytes(arrangement.layout);
  return most;
}

int64_t Estimator::pinned_bytes(const Arrangement& arrangement) const {
  if (!on_gpus_ || !job_.checkpoint.enable || !job_.checkpoint.is_async()) return 0;
  double most = 0;
  for (int64_t rank = 0; rank < arrangement.layout.pipeline; ++rank)
    most = std::max(most, saved_elements(arrangement, rank));
  return HostCopy::pinned_bytes(std::llround(most));
}

// How often all layers together move a token in a step. Each dispatches and combines it in both
// directions, and a recomputation dispatches it again.
double Estimator::token_exchanges(const Arrangement& arrangement) const {
  const int64_t nth = arrangement.checkpointing.every_nth_block();
  double count = 0;
  for (const Part& block : blocks_) {
    if (block.experts == 0) continue;
    count += 4;
    if (share_per_round(arrangement) < 1) {
      count += 1;
    } else if (nth > 0) {
      count += (block.repeats_combine ? 2.0 : 1.0) / nth;
    }
  }
  return count;
}

// The formulas of docs/parallelism.md, for the mean stage.
std::vector<Transfer> Estimator::traffic(const Arrangement& arrangement) const {
  const Degrees& d = arrangement.layout;
  const int64_t all = shards(d);
  double gathered = 0;
  double owned = 0;
  const auto count = [&](const Part& part) {
    gathered += part.whole * sent_share(all) +
                part.matrices / d.tensor * sent_share(all / d.tensor) +
                part.experts / d.expert * sent_share(all / d.expert);
    owned += part.trained / all;
  };
  count(embedding_);
  count(head_);
  std::ranges::for_each(blocks_, count);
  const double per_weight = d.reshards() ? passes(arrangement) * (2 * bytes_ + 4) : bytes_ + 4;
  const double tokens =
      static_cast<double>(job_.training.global_batch_size * job_.training.seq_len) /
      (d.data(ranks_) * d.context * d.tensor);
  const double row = tokens * bytes_ * config_.hidden_size;
  const int64_t nth = arrangement.checkpointing.every_nth_block();
  const double again = (nth > 0 ? 1 + 0.5 / nth : 1) / d.pipeline;
  double exchanged = 0;
  double redistributed = 0;
  for (const Part& block : blocks_) {
    exchanged += tokens * bytes_ * block.exchanged(config_.hidden_size);
    redistributed += 2 * again * tokens * bytes_ * block.mixer_spec->cost.redistributed;
  }
  return {
      {"shard", per_weight * gathered / d.pipeline, all},
      {"replicate", 8 * sent_share(d.replicate) * owned / d.pipeline, all * d.replicate},
      {"expert",
       token_exchanges(arrangement) / d.pipeline * row * exchanged_per_token(d) *
           sent_share(d.expert),
       d.expert},
      {"tensor",
       4 * again * (config_.num_layers + 1) * (d.tensor - 1) * row +
           redistributed * sent_share(d.tensor),
       d.tensor},
      {"context", 2 * again * (d.context - 1) * exchanged + redistributed * sent_share(d.context),
       d.context * d.tensor},
      {"pipeline", d.pipeline > 1 ? 2 * row * d.stages_per_rank() : 0, ranks_}};
}

double Estimator::slowdown(const Arrangement& arrangement) const {
  const Degrees& d = arrangement.layout;
  const int64_t in_a_row = d.pipeline_schedule == Degrees::Schedule::kGPipe
                               ? arrangement.local_batch_size / arrangement.microbatch_size()
                               : passes(arrangement) * d.stages_per_rank();
  const double layers = static_cast<double>(config_.num_layers) / d.pipeline;
  return (1 + repeated_share(arrangement.checkpointing) / 3) *
         (1 + static_cast<double>(d.pipeline - 1) / in_a_row) * std::ceil(layers) / layers;
}

}  // namespace switchyard::trainer
