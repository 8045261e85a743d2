#include "compile/checkpoint.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>

#include <deque>
#include <map>

#include "compile/ir/op_traits.h"
#include "compile/lazy/recorder.h"
#include "compile/recompute/autocast_state.h"
#include "compile/recompute/lineage.h"
#include "compile/recompute/undo_log.h"
#include "compile/runtime/random_state.h"
#include "compile/trace/tracer.h"
#include "nn/module.h"

namespace switchyard::compile {

namespace autograd = torch::autograd;

// One call of checkpoint(). The tensors that it did not keep hold it alive.
struct Frame : std::enable_shared_from_this<Frame> {
  struct Dropped {
    std::vector<int64_t> sizes;
    int64_t version = 0;
    Fingerprint fingerprint = 0;
    Tensor recomputed;
    bool wanted = true;
  };
  struct Input {
    Tensor tensor;  // Without its history, which may come to hold this frame.
    bool requires_grad = false;
    size_t first_alias = 0;  // The first input that is the same tensor.
    int64_t version = 0;
  };

  std::function<Tensors(const Tensors&)> function;
  Keep keep;
  std::vector<Input> inputs;
  Lineage lineage;
  UndoLog forward_changes;
  RandomState first_random_state;
  AutocastState autocast;
  std::vector<std::pair<std::any, RandomState>> decisions;  // Each with the state after it.
  std::map<size_t, RandomState> random_states_after_hooks;  // By the count of layers called before.
  std::map<const nn::AttrBase*, c10::Scalar> attributes;    // As the forward found them.
  std::deque<Tensors> kept;                                 // The results of costly operators.
  std::vector<Dropped> dropped;
  bool recomputed = false;
  bool always_recomputes = false;  // If so, its outputs hold it alive too.

  Tensors fresh_inputs();
  void recompute();

  // Gives a copy to each kept result that a write to `tensor` would change.
  void protect_from(const Tensor& tensor) {
    for (Tensors& results : kept) {
      for (Tensor& result : results) {
        if (result.defined() && tensor.defined() && result.is_alias_of(tensor))
          result = result.clone();
      }
    }
  }
};

// One run of a frame's function.
class Pass final : public nn::Listener {
 public:
  Pass(Frame& of, bool again) : frame(of), is_recomputation(again) {}

  c10::Scalar read(const nn::AttrBase& attr) override {
    frame.attributes.emplace(&attr, attr.peek());
    return attr.peek();
  }

  void write(const nn::AttrBase& attr, const c10::Scalar& value) override {
    read(attr);
    attr.poke(value);
  }

  void run_hooks(const nn::Module& module, nn::HookKind kind, at::TensorList tensors) override {
    const size_t call = layers_called_++;
    auto& states = frame.random_states_after_hooks;
    if (is_recomputation) {
      if (states.contains(call)) states.at(call).restore();
    } else if (module.has_hooks(kind)) {
      const OutsideCheckpoint outside;
      module.run_hooks(kind, tensors);
      states.emplace(call, frame.first_random_state.now());
    }
  }

  Frame& frame;
  bool is_recomputation;
  size_t next_decision = 0;
  size_t next_saved = 0;
  UndoLog changes;

 private:
  size_t layers_called_ = 0;
};

namespace {

thread_local Pass* current = nullptr;

bool is_worth_keeping(const c10::OperatorHandle& op) {
  const auto is_new_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType && result.alias_info() == nullptr;
  };
  const std::vector<c10::Argument>& results = op.schema().returns();
  return (is_costly(op) || has_effects(op)) && !op.schema().is_mutable() && !results.empty() &&
         std::ranges::all_of(results, is_new_tensor);
}

// The recomputation is handed the forward's results.
void keep_costly_results(const OperatorCall& call) {
  Frame& frame = current->frame;
  const c10::FunctionSchema& schema = call.op.schema();
  if (!is_worth_keeping(call.op)) return call.proceed();
  const size_t index = remember([&] {
    call.proceed();
    Tensors& results = frame.kept.emplace_back();
    for (const c10::IValue& result : torch::jit::last(call.stack, schema.returns().size())) {
      results.push_back(result.toTensor().defined() ? result.toTensor().variable_data() : Tensor());
    }
    return frame.kept.size() - 1;
  });
  if (!current->is_recomputation) return;
  torch::jit::drop(call.stack, schema.arguments().size());
  for (Tensor& result : frame.kept[index]) call.stack.emplace_back(std::move(result));
}

void prepare_for_changes(const OperatorCall& call, Pass& pass) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kInterceptKey);
  for (const Tensor& target : written_by(call)) {
    if (!pass.is_recomputation) pass.frame.protect_from(target);
    if (!pass.frame.lineage.was_made_in_this_run(target)) pass.changes.record(target);
  }
  for (const auto& argument : torch::jit::last(call.stack, call.op.schema().arguments().size())) {
    if (argument.isGenerator()) pass.changes.record(argument.toGenerator());
  }
}

void watch_operator(const OperatorCall& call) {
  Frame& frame = current->frame;
  prepare_for_changes(call, *current);
  frame.lineage.follow(call, [&] {
    return frame.keep == Keep::kCostly ? keep_costly_results(call) : call.proceed();
  });
}

Tensors run(Pass& pass, const Tensors& inputs) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(current, &pass)] { current = outer; });
  const nn::ScopedListener listening(&pass);
  const Interception watching(watch_operator);
  // A cast that autocast had cached for the forward would be made anew by the recomputation.
  const auto cache_again =
      c10::make_scope_exit([was_on = at::autocast::is_autocast_cache_enabled()] {
        at::autocast::set_autocast_cache_enabled(was_on);
      });
  at::autocast::set_autocast_cache_enabled(false);
  pass.frame.lineage.start_run();
  return pass.frame.function(inputs);
}

// The same memory and version counter, but no leaf, so that it may be written to.
struct WritableAlias : autograd::Function<WritableAlias> {
  static Tensor forward(autograd::AutogradContext*, const Tensor& x) { return x.tensor_data(); }
  static Tensors backward(autograd::AutogradContext*, const Tensors& grads) { return grads; }
};

// They lie in their memory, and share it, as the tensors do, and so get the same fingerprints.
Tensors copies_without_history(Tensors tensors) {
  std::map<std::pair<const c10::StorageImpl*, at::ScalarType>, Tensor> memories;
  for (Tensor& x : tensors) {
    if (!x.defined()) continue;
    Tensor copy;
    if (x.has_storage() && !x.is_conj() && !x.is_neg()) {
      Tensor& memory = memories[{x.storage().unsafeGetStorageImpl(), x.scalar_type()}];
      if (!memory.defined()) memory = at::empty({0}, x.options()).set_(x.storage()).clone();
      copy = memory.as_strided(x.sizes(), x.strides(), x.storage_offset()).detach();
      if (!x.is_inference()) set_version(copy, x._version());
    } else {
      copy = x.detach().clone();
    }
    x = copy.set_requires_grad(x.requires_grad());
  }
  return tensors;
}

constexpr const char* kKeepItFixed =
    ". Whatever a checkpoint reads must stay as it is until the backward: change it afterwards, "
    "give the checkpoint a copy, or read it through an Attr or compile::remember()";

// Within a trace, the partitioner does the work.
Tensors run_in_trace(Tracer& tracer, const std::function<Tensors(const Tensors&)>& function,
                     const Tensors& inputs, Keep keep) {
  const auto restore =
      c10::make_scope_exit([&, outer = tracer.is_checkpointed] { tracer.is_checkpointed = outer; });
  if (tracer.is_checkpointed == nullptr) {
    tracer.is_checkpointed = [](const c10::OperatorHandle&) { return true; };
    if (keep == Keep::kCostly)
      tracer.is_checkpointed = [](const c10::OperatorHandle& op) { return !is_costly(op); };
  }
  return function(inputs);
}

// In the forward: notes that a tensor was saved, and lets it go.
class DropHook final : public autograd::SavedVariableHooks {
 public:
  explicit DropHook(Frame& frame) : frame_(frame.shared_from_this()), index_(frame.dropped.size()) {
    frame.dropped.emplace_back();
  }
  ~DropHook() override { frame_->dropped[index_] = {.wanted = false}; }

  void call_pack_hook(const Tensor& tensor) override {
    frame_->dropped[index_].sizes = tensor.sizes().vec();
    frame_->dropped[index_].version = tensor._version();
    frame_->dropped[index_].fingerprint = frame_->lineage.of(tensor);
  }

  Tensor call_unpack_hook() override {
    frame_->recompute();
    const Frame::Dropped& dropped = frame_->dropped[index_];
    TORCH_CHECK(dropped.recomputed._version() == dropped.version, "a tensor of shape ",
                at::IntArrayRef(dropped.sizes), " was changed in place after a checkpoint saved it",
                kKeepItFixed);
    return dropped.recomputed;
  }

 private:
  std::shared_ptr<Frame> frame_;
  size_t index_;
};

// In the recomputation: hands the tensor to the forward's graph. This run's graph is never used.
class CollectHook final : public autograd::SavedVariableHooks {
 public:
  explicit CollectHook(Pass& pass) : pass_(pass) {}

  void call_pack_hook(const Tensor& tensor) override {
    const size_t index = pass_.next_saved++;
    if (index >= pass_.frame.dropped.size() || !pass_.frame.dropped[index].wanted) return;
    Frame::Dropped& dropped = pass_.frame.dropped[index];
    TORCH_CHECK(tensor.sizes() == dropped.sizes, "a recomputation saved a tensor of shape ",
                tensor.sizes(), " where its forward saved ", at::IntArrayRef(dropped.sizes),
                kKeepItFixed);
    TORCH_CHECK(pass_.frame.lineage.of(tensor) == dropped.fingerprint,
                "a recomputation would give a tensor of shape ", tensor.sizes(),
                " other values than its forward did, since a tensor was changed in place or "
                "replaced, or a C++ value has changed",
                kKeepItFixed);
    dropped.recomputed = tensor.tensor_data();
    if (!pass_.frame.forward_changes.covers(tensor)) return;
    // Its memory is about to get back what it held before the recomputation.
    const OutsideCheckpoint outside;
    dropped.recomputed = dropped.recomputed.clone();
    set_version(dropped.recomputed, dropped.version);
  }

  Tensor call_unpack_hook() override {
    TORCH_CHECK(false,
                "a backward ran through a recomputation; call backward() or grad() outside the "
                "checkpoint, and have its function return any tensor that it now stores");
  }

 private:
  Pass& pass_;
};

// Starts the recomputation when the backward reaches an output.
class RecomputeHook final : public autograd::FunctionPreHook {
 public:
  explicit RecomputeHook(const std::shared_ptr<Frame>& frame)
      : frame_(frame), held_(frame->always_recomputes ? frame : nullptr) {}

  Tensors operator()(const Tensors& gradients) override {
    if (const auto alive = frame_.lock()) alive->recompute();
    held_.reset();
    return gradients;
  }

 private:
  std::weak_ptr<Frame> frame_;
  std::shared_ptr<Frame> held_;
};

// LibTorch asks the default engine for the hooks of each tensor that it saves.
class HookEngine final : public autograd::Engine {
 public:
  static autograd::Engine& instance() {
    static HookEngine engine;
    return engine;
  }

  // Only the first engine to run in a process gets threads for devices, so this one never runs.
  Tensors execute(const autograd::edge_list& roots, const Tensors& inputs, bool keep_graph,
                  bool create_graph, bool accumulate_grad,
                  const autograd::edge_list& outputs) override {
    return get_base_engine().execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                     outputs);
  }

  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    if (current == nullptr) return nullptr;
    if (current->is_recomputation) return std::make_unique<CollectHook>(*current);
    return std::make_unique<DropHook>(current->frame);
  }
};

Tensor pin_kernel(const Tensor& decision) {
  return remember([&] { return decision.clone(); }).clone();
}

Tensor pin_meta(const Tensor& decision) {
  return at::empty_symint(decision.sym_sizes(), decision.options());
}

}  // namespace

Tensors Frame::fresh_inputs() {
  Tensors fresh;
  for (const auto& [tensor, requires_grad, first_alias, version] : inputs) {
    if (!tensor.defined() || first_alias < fresh.size()) {
      fresh.push_back(tensor.defined() ? fresh[first_alias] : tensor);
      continue;
    }
    TORCH_CHECK(tensor.is_inference() || tensor._version() == version, "input ", fresh.size(),
                " of a checkpoint was changed in place, so it cannot be recomputed", kKeepItFixed);
    lineage.of(tensor);  // Its memory may be new.
    Tensor& input = fresh.emplace_back(tensor.detach().set_requires_grad(requires_grad));
    if (requires_grad && forward_changes.covers(input)) input = WritableAlias::apply(input);
  }
  return fresh;
}

void Frame::recompute() {
  if (recomputed) return;
  const OutsideCheckpoint outside;
  const auto redo = c10::make_scope_exit([later = forward_changes.undo()] { later.undo(); });
  const auto swap_attributes = [&] {
    for (auto& [attr, value] : attributes) attr->poke(std::exchange(value, attr->peek()));
  };
  swap_attributes();
  const auto swap_back = c10::make_scope_exit(swap_attributes);
  const auto restore = c10::make_scope_exit([now = first_random_state.now()] { now.restore(); });
  first_random_state.restore();
  const auto restore_autocast = c10::make_scope_exit([now = AutocastState()] { now.restore(); });
  autocast.restore();
  const at::AutoGradMode with_gradients(true);
  Pass pass(*this, true);
  const auto undo = c10::make_scope_exit([&] { pass.changes.undo(); });
  run(pass, fresh_inputs());
  TORCH_CHECK(pass.next_saved == dropped.size(), "a recomputation saved ", pass.next_saved,
              " tensors, but its forward saved ", dropped.size(), kKeepItFixed);
  recomputed = true;
  inputs.clear();
  lineage = {};
  forward_changes = {};
  decisions.clear();
}

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  library.def("pin(Tensor decision) -> Tensor");
  library.impl("pin", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, pin_kernel));
  library.impl("pin", torch::dispatch(c10::DispatchKey::Meta, pin_meta));
}

Tensor pin(const Tensor& decision) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("switchyard::pin", "").typed<decltype(pin)>();
  return op.call(decision.detach());
}

std::any detail::remember(c10::function_ref<std::any()> decide) {
  if (current == nullptr) return decide();
  Pass& pass = *current;
  if (pass.is_recomputation) {
    TORCH_CHECK(pass.next_decision < pass.frame.decisions.size(),
                "a recomputation took another path than its forward", kKeepItFixed);
    const auto& [decision, random_state] = pass.frame.decisions[pass.next_decision++];
    random_state.restore();
    return decision;
  }
  const OutsideCheckpoint outside;  // The recomputation will skip whatever this saves or decides.
  std::any decision = decide();
  pass.frame.decisions.emplace_back(decision, pass.frame.first_random_state.now());
  return decision;
}

void detail::always_recompute() { current->frame.always_recomputes = true; }

Tensors run_once(c10::function_ref<Tensors()> function) {
  if (current == nullptr) return function();
  Tensors results;
  const Tensors kept = remember([&] {
    results = function();
    return copies_without_history(results);  // The results' history holds the frame.
  });
  if (current->is_recomputation) {
    for (const Tensor& x : kept)
      results.push_back(x.defined() && x.requires_grad() ? WritableAlias::apply(x) : x);
  }
  current->frame.lineage.take_on_trust(results);
  return results;
}

CheckpointInterest checkpoint_interest() {
  if (current == nullptr) return {};
  return {&current->frame.lineage, current->frame.keep == Keep::kCostly};
}

OutsideCheckpoint::OutsideCheckpoint() : outer_(std::exchange(current, nullptr)) {}

OutsideCheckpoint::~OutsideCheckpoint() { current = outer_; }

Tensors checkpoint(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                   Keep keep) {
  if (Recorder* recorder = Recorder::current()) return recorder->checkpoint(function, inputs, keep);
  if (Tracer* tracer = Tracer::current()) return run_in_trace(*tracer, function, inputs, keep);
  // Within another checkpoint, that one decides what is kept.
  if (!at::GradMode::is_enabled() || current != nullptr) return function(inputs);
  autograd::set_default_engine_stub(&HookEngine::instance);

  const auto frame = std::make_shared<Frame>();
  frame->function = std::move(function);
  frame->keep = keep;
  std::vector<at::Device> devices;
  for (const Tensor& input : inputs) {
    Frame::Input& kept = frame->inputs.emplace_back();
    if (!input.defined()) continue;
    const auto same =
        std::ranges::find_if(inputs, [&](const Tensor& x) { return x.is_same(input); });
    kept = {input.requires_grad() && input.is_leaf() ? input : input.tensor_data(),
            input.requires_grad(), static_cast<size_t>(same - inputs.begin()),
            input.is_inference() ? 0 : input._version()};
    devices.push_back(input.device());
  }
  frame->first_random_state = RandomState(devices);

  Pass pass(*frame, false);
  Tensors outputs = run(pass, inputs);
  frame->forward_changes = std::move(pass.changes);
  frame->forward_changes.close();
  for (const Tensor& output : outputs) {
    frame->protect_from(output);
    if (!output.defined() || !output.grad_fn()) continue;
    output.grad_fn()->add_pre_hook(std::make_unique<RecomputeHook>(frame));
  }
  return outputs;
}

}  // namespace switchyard::compile
