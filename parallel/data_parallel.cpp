#include "parallel/data_parallel.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <map>

#include "kernels/optimizer_step.h"

namespace switchyard::parallel {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

void wait(Pending& pending) {
  if (pending) std::exchange(pending, nullptr)();
}

bool needs_gradient(const Tensor& x) { return x.defined() && x.requires_grad(); }

// The identity. Its backward makes a call, before any hook on the tensors can recompute anything.
struct BeforeBackward : torch::autograd::Function<BeforeBackward> {
  struct Call : torch::CustomClassHolder {
    explicit Call(std::function<void()> f) : function(std::move(f)) {}
    std::function<void()> function;
  };

  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const c10::intrusive_ptr<Call>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    variable_list outputs;
    variable_list constants;
    for (const Tensor& input : inputs) {
      outputs.push_back(input.detach());
      if (!input.requires_grad()) constants.push_back(outputs.back());
    }
    context->mark_non_differentiable(constants);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    c10::static_intrusive_pointer_cast<Call>(context->saved_data["call"].toCapsule())->function();
    grads.emplace_back();  // For `call`.
    return grads;
  }
};

const Group& shards_of(const nn::Parameter& slot, const Mesh& mesh) {
  if (slot.sharding() == nn::Sharding::kByExpert) return mesh.expert_shards;
  const bool is_split =
      slot.sharding() != nn::Sharding::kReplicated && mesh.sequence.tensor.size() > 1;
  return is_split ? mesh.matrix_shards : mesh.whole_shards;
}

}  // namespace

// A unit's parameters that have one type, are sharded over one group, and are all frozen or all
// trained.
class ShardedWeights::Bucket {
 public:
  Bucket(std::vector<nn::NamedParameter> parameters, const at::TensorOptions& options, Group shards,
         Group replicas, bool has_masters)
      : shards_(std::move(shards)),
        replicas_(std::move(replicas)),
        whole_(std::move(parameters), options, shards_.size()) {
    const int64_t size = whole_.values().numel() / shards_.size();
    if (is_sharded()) nn::free_storage(whole_.values());
    const at::TensorOptions kept = has_masters ? options.dtype(at::kFloat) : options;
    const auto zeros = [&] { return at::zeros({size}, kept); };
    values_ = is_sharded() || options.dtype() != kept.dtype() ? zeros() : whole_.values();
    if (whole_.parameters().front().slot->is_frozen()) return;
    is_sharded() ? whole_.make_trainable() : whole_.allocate_gradients();
    gradients_ = is_sharded() ? zeros() : whole_.gradients();
  }

  void list_pieces(std::vector<nn::Piece>& pieces) const {
    for (size_t i = 0; i < whole_.parameters().size(); ++i) {
      const nn::NamedParameter& parameter = whole_.parameters()[i];
      const int64_t start = whole_.offset(i) - shards_.rank() * values_.numel();
      const int64_t begin = std::max<int64_t>(start, 0);
      const int64_t end = std::min(start + (*parameter.slot)->numel(), values_.numel());
      if (begin >= end) continue;
      pieces.push_back({parameter, begin - start, values_.slice(0, begin, end),
                        is_trained() ? gradients_.slice(0, begin, end) : Tensor(), is_first_copy(),
                        keeps_bfloat16_copy() ? whole_.values().slice(0, begin, end) : Tensor()});
    }
  }

  void start_gather() {
    if (std::exchange(is_gathered_, true) || values_.is_same(whole_.values())) return;
    if (!is_sharded()) {
      if (std::exchange(rounded_version_, {}) != values_._version()) whole_.values().copy_(values_);
      return;
    }
    nn::allocate_storage(whole_.values());
    gathering_ = shards_.start_all_gather(whole_.values(), values_.to(whole_.values().dtype()));
  }
  void finish_gather() { wait(gathering_); }

  void note_rounded(c10::function_ref<bool(const nn::NamedParameter&)> is_rounded) {
    rounded_version_.reset();
    if (keeps_bfloat16_copy() && std::ranges::all_of(whole_.parameters(), is_rounded))
      rounded_version_ = values_._version();
  }

  // With `outdated`, also a rounded copy that could otherwise stay.
  void release(bool outdated) {
    finish_gather();
    if (is_sharded()) nn::free_storage(whole_.values());
    if (is_sharded() || outdated) is_gathered_ = false;
  }

  // Until its backward comes, an unsharded gradient's memory can hold activations.
  void clear_gradients() { is_sharded() ? void(gradients_.zero_()) : whole_.close_gradients(); }
  void open_gradients() { whole_.open_gradients(); }
  void settle_gradients() { whole_.settle_gradients(); }

  void start_scatter(bool then_sum_replicas) {
    if (is_sharded())
      scattering_ = shards_.start_add_scattered(gradients_, whole_.take_gradients());
    then_sum_replicas_ = then_sum_replicas;
  }

  void finish_scatter() {
    wait(scattering_);
    if (then_sum_replicas_) start_sum();
  }

  void start_sum() { summing_ = replicas_.start_all_sum(gradients_); }
  void finish_sum() { wait(summing_); }

  const Tensor& gradients() const { return gradients_; }
  bool has_memory() const { return is_sharded() || whole_.has_open_gradients(); }
  bool is_trained() const { return gradients_.defined(); }
  bool scatters_in_background() const { return shards_.works_in_background(); }
  bool is_first_copy() const { return replicas_.rank() == 0; }

 private:
  bool is_sharded() const { return shards_.communicates(); }
  bool keeps_bfloat16_copy() const {
    return !is_sharded() && whole_.values().dtype() == at::kBFloat16 &&
           values_.dtype() == at::kFloat;
  }

  Group shards_;
  Group replicas_;
  nn::FlatBuffer whole_;  // If sharded, it has memory only while it is in use.
  Tensor values_;
  Tensor gradients_;
  bool is_gathered_ = false;
  std::optional<int64_t> rounded_version_;  // Of the values that the copy is known to match.
  bool then_sum_replicas_ = false;
  Pending gathering_;
  Pending scattering_;
  Pending summing_;
};

ShardedWeights::ShardedWeights(const std::vector<Unit>& units, const Mesh& mesh,
                               const at::TensorOptions& compute_in, bool reshard)
    : reshard_(reshard), device_(compute_in.device()) {
  for (const Unit& unit : units) {
    std::map<std::tuple<const Group*, at::ScalarType, bool>, std::vector<nn::NamedParameter>> alike;
    for (const nn::NamedParameter& parameter : unit.parameters) {
      const at::ScalarType dtype =
          parameter.slot->is_always_float32() ? at::kFloat : compute_in.dtype().toScalarType();
      alike[{&shards_of(*parameter.slot, mesh), dtype, parameter.slot->is_frozen()}].push_back(
          parameter);
    }
    UnitState& state = units_.emplace_back(unit.is_lookup, unit.is_tied);
    for (const auto& [key, parameters] : alike) {
      const auto [shards, dtype, is_frozen] = key;
      buckets_.push_back(std::make_unique<Bucket>(parameters, compute_in.dtype(dtype), *shards,
                                                  unit.is_tied ? mesh.tied_replicas : mesh.replicas,
                                                  !(is_frozen && unit.rounds_frozen)));
      buckets_.back()->list_pieces(pieces_);
      state.buckets.push_back(buckets_.back().get());
      if (!is_frozen) state.trained.push_back(buckets_.back().get());
    }
  }
}

ShardedWeights::~ShardedWeights() = default;

void ShardedWeights::fetch(size_t unit) {
  for (Bucket* bucket : units_[unit].buckets) bucket->start_gather();
}

void ShardedWeights::await(size_t unit) {
  for (Bucket* bucket : units_[unit].buckets) bucket->finish_gather();
}

void ShardedWeights::release(size_t unit) {
  if (!reshard_) return;
  for (Bucket* bucket : units_[unit].buckets) bucket->release(/*outdated=*/false);
}

std::vector<Tensor> ShardedWeights::run(const std::vector<size_t>& units,
                                        c10::function_ref<std::vector<Tensor>()> forward) {
  const size_t next = units.back() + 1;
  for (const size_t unit : units) fetch(unit);
  if (next < units_.size()) fetch(next);
  for (const size_t unit : units) await(unit);
  std::vector<Tensor> results = forward();
  const bool has_backward = std::ranges::any_of(results, needs_gradient);
  units_[units.back()].has_backward = has_backward;
  // The last unit is the first that a backward needs.
  if (next < units_.size()) {
    for (const size_t unit : units) release(unit);
  }
  if (!at::GradMode::is_enabled() || !has_backward) return results;
  results = BeforeBackward::apply(
      at::TensorList(results),
      c10::make_intrusive<BeforeBackward::Call>([this, units] { begin_backward(units); }));
  return units_[units.back()].is_tied ? postpone_backward(results) : results;
}

// Within one graph, autograd would hold a tied unit's gradient from the model's far end until this
// end had added its own. So this end gets a backward of its own, after the rest.
std::vector<Tensor> ShardedWeights::postpone_backward(const std::vector<Tensor>& results) {
  std::vector<Tensor> leaves;
  for (const Tensor& result : results) {
    leaves.push_back(result.detach().requires_grad_());
    leaves.back().register_hook([this, result](const Tensor& gradient) {
      postponed_roots_.push_back(result);
      postponed_gradients_.push_back(gradient);
    });
  }
  return leaves;
}

// Of the nodes that are ready, autograd runs the one made last. So when it gets to a unit's
// results, it has finished all that ran after that unit, and has accumulated their parameters'
// gradients.
void ShardedWeights::begin_backward(const std::vector<size_t>& units) {
  end_backward();
  const size_t turn = units.back();
  for (const size_t unit : units) {
    if (unit != turn || !units_[unit].is_lookup) fetch(unit);
  }
  if (turn > 0 && !units_[turn - 1].is_lookup && units_[turn - 1].has_backward) fetch(turn - 1);
  for (const size_t unit : units) {
    units_[unit].in_backward = true;
    for (Bucket* bucket : units_[unit].trained) bucket->open_gradients();
    await(unit);
  }
}

// Where the back end can, a unit's gradients travel while the next unit computes.
void ShardedWeights::end_backward() {
  finish_scatters();
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    UnitState& state = units_[unit];
    if (!std::exchange(state.in_backward, false)) continue;
    release(unit);
    for (Bucket* bucket : state.trained) bucket->settle_gradients();
    if (!reshard_ && !is_last_backward_) continue;
    for (Bucket* bucket : state.trained) {
      // A tied unit's gradient is not complete until the step ends.
      bucket->start_scatter(/*then_sum_replicas=*/is_last_backward_ && !state.is_tied);
      scattering_.push_back(bucket);
      if (!bucket->scatters_in_background()) finish_scatters();  // It would only hold memory.
    }
  }
}

void ShardedWeights::finish_scatters() {
  for (Bucket* bucket : std::exchange(scattering_, {})) bucket->finish_scatter();
}

void ShardedWeights::begin_step() {
  for (const UnitState& unit : units_) {
    for (Bucket* bucket : unit.trained) bucket->clear_gradients();
  }
}

void ShardedWeights::backward(const std::vector<Tensor>& roots,
                              const std::vector<Tensor>& gradients, bool is_last) {
  is_last_backward_ = is_last;
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore =
      c10::make_scope_exit([outer = state] { c10::AutogradState::set_tls_state(outer); });
  state.set_multithreading_enabled(false);  // One queue, so one order.
  std::vector<Tensor> live_roots;
  std::vector<Tensor> live_gradients;
  for (size_t i = 0; i < roots.size(); ++i) {
    if (!needs_gradient(roots[i])) continue;
    live_roots.push_back(roots[i]);
    live_gradients.push_back(gradients[i]);
  }
  if (!live_roots.empty()) torch::autograd::backward(live_roots, live_gradients);
  if (!postponed_roots_.empty())
    torch::autograd::backward(std::exchange(postponed_roots_, {}),
                              std::exchange(postponed_gradients_, {}));
  end_backward();
}

void ShardedWeights::finish_step() {
  finish_scatters();
  for (const UnitState& unit : units_) {
    for (Bucket* bucket : unit.trained) {
      // If no backward came by. Otherwise they may be on their way, and must not be written.
      if (!bucket->has_memory()) bucket->settle_gradients();
      if (unit.is_tied) bucket->start_sum();
      bucket->finish_sum();
    }
    for (Bucket* bucket : unit.buckets) bucket->release(/*outdated=*/true);
  }
}

void ShardedWeights::note_rounded(c10::function_ref<bool(const nn::NamedParameter&)> is_rounded) {
  for (const auto& bucket : buckets_) bucket->note_rounded(is_rounded);
}

Tensor ShardedWeights::squared_norm_share() const {
  Tensor sum = at::zeros({}, at::TensorOptions(at::kDouble).device(device_));
  for (const auto& bucket : buckets_) {
    if (bucket->is_trained() && bucket->is_first_copy())
      sum += kernels::sum_of_squares(bucket->gradients());
  }
  return sum;
}

}  // namespace switchyard::parallel
