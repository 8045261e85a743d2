#include "compile/region.h"

#include <fmt/format.h>
#include <torch/csrc/autograd/variable.h>

#include <ranges>
#include <unordered_set>

#include "compile/checkpoint.h"
#include "compile/lazy/recorder.h"
#include "compile/recompute/effect_log.h"
#include "compile/recompute/lineage.h"
#include "compile/runtime/compare_eager.h"
#include "compile/tail.h"
#include "compile/trace/graph_cache.h"
#include "compile/trace/tracer.h"

namespace switchyard::compile {
namespace {

// A trace would run the hook's operators into the graph, and autograd would then run them again.
bool has_gradient_hook(const Tensor& tensor) {
  return tensor.requires_grad() && !torch::autograd::impl::hooks(tensor).empty();
}

bool is_autocast_on() {
  const c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  return !excluded.has(c10::DispatchKey::AutocastCPU) ||
         !excluded.has(c10::DispatchKey::AutocastCUDA);
}

// Kernels read plain memory.
bool is_unusual(const Tensor* x) {
  return x->defined() && (x->layout() != at::kStrided || x->is_nested() || x->is_quantized() ||
                          x->is_conj() || x->is_neg() || x->_is_zerotensor());
}

// What keeps any graph from serving a call, or null.
const char* find_obstacle(const CallInputs& inputs, const Tensors& captures) {
  if (is_autocast_on()) return "under autocast";
  if (std::ranges::any_of(captures, has_gradient_hook)) return "while a captured tensor has a hook";
  if (std::ranges::any_of(inputs.tensors, is_unusual))
    return "on tensors that are not plain and strided";
  return nullptr;
}

// A checkpoint around the call has to hear of them, as it would from eager code.
void repeat_attribute_use(const Trace& trace, const nn::Contents& module, const Symbols& symbols) {
  if (nn::Listener::current() != nullptr) {
    for (const Trace::AttrRead& read : trace.attr_reads) module.attrs[read.attr].item->read();
  }
  for (const auto& [attr, value] : trace.attr_writes) {
    module.attrs[attr].item->write(value.build(symbols, nullptr).toScalar());
  }
}

}  // namespace

class Region::Impl {
 public:
  Impl(const std::string& name, RegionOptions options, Body body);

  Tensors call(nn::Module& module, const Tensors& arguments);
  bool is_cached(nn::Module& module, const Tensors& arguments);
  std::vector<RegionReport> reports() const;

  bool is_method = true;  // If not, the module's purity says nothing of the code's.

 private:
  GraphCache& cache() { return caches_[at::GradMode::is_enabled()]; }
  void list_captures();
  bool reports_obstacle(const CallInputs& inputs);
  bool recomputes() const;
  Tensors record_and_run(nn::Module& module, CallInputs& inputs, const Tensors& arguments,
                         Program::Extent extent);
  Tensors run(const RegionCall& call, const Tensors& arguments, Program::Extent extent);
  Tensors run_eagerly(const Body& body, nn::Module& module, const Tensors& arguments) const;
  Tensors fall_back(const GraphCache::Entry& entry, const RegionCall& call,
                    const Tensors& arguments);

  RegionOptions options_;
  Tensors fixed_captures_;
  Body body_;
  std::array<GraphCache, 2> caches_;  // Without gradients, and with.
};

Region::Impl::Impl(const std::string& name, RegionOptions options, Body body)
    : options_(std::move(options)), fixed_captures_(options_.captures), body_(std::move(body)) {
  const double budget = options_.recompute.memory_budget;
  TORCH_CHECK_VALUE(0 <= budget && budget <= 1, "region ", name,
                    ": memory_budget must be from 0 to 1, not ", budget);
  TORCH_CHECK_VALUE(options_.recompile_limit >= 0, "region ", name,
                    ": recompile_limit must be at least 0");
  list_captures();
  caches_[0].report.name = name + "/eval";
  caches_[1].report.name = name;
}

void Region::Impl::list_captures() {
  Tensors captures = fixed_captures_;
  for (const auto& append : options_.capture_lists) append(captures);
  std::unordered_set<const c10::TensorImpl*> seen;  // A tied weight is listed once per use.
  std::erase_if(captures, [&](const Tensor& x) {
    return !x.defined() || !seen.insert(x.unsafeGetTensorImpl()).second;
  });
  options_.captures = std::move(captures);
}

Tensors Region::Impl::call(nn::Module& module, const Tensors& arguments) {
  const auto extent = Tail::claim_feed() ? Program::Extent::kSaved : Program::Extent::kWhole;
  // Inside another region, the code simply joins that one's graph.
  Tracer* outer = Tracer::current();
  if (outer != nullptr) std::ranges::copy(options_.watches, std::back_inserter(outer->watches));
  if (!options_.enable || outer != nullptr || Recorder::current() != nullptr)
    return run_eagerly(body_, module, arguments);

  if (!options_.capture_lists.empty()) list_captures();
  CallInputs inputs(arguments, module, options_.captures);
  ++cache().report.calls;
  if (options_.pure || (is_method && inputs.module.pure))
    return run({options_, body_, module, inputs}, arguments, extent);
  return record_and_run(module, inputs, arguments, extent);
}

// A recomputation takes its forward's recording, or its results, and does not run the code again.
Tensors Region::Impl::record_and_run(nn::Module& module, CallInputs& inputs,
                                     const Tensors& arguments, Program::Extent extent) {
  GraphCache& graphs = cache();
  if (remember([&] { return reports_obstacle(inputs); }))
    return fall_back(nullptr, {options_, body_, module, inputs}, arguments);

  // Under Keep::kCostly no rank repeats an operator with effects.
  const CheckpointInterest around = checkpoint_interest();
  const bool repeats_effects = around.lineage != nullptr && !around.in_every_operator;
  EffectLog forward_effects;
  std::optional<Recorded> forward;
  const int64_t versions = nn::sum_of_versions(arguments);
  Tensors results = run_once([&] {
    std::optional<Interception> watching;
    if (repeats_effects)
      watching.emplace(std::bind_front(&EffectLog::note_and_run, &forward_effects));
    forward =
        Recorder::record(body_, module, inputs,
                         find_dynamic_arguments(inputs, options_.shapes, graphs.last_signature()),
                         options_.dynamic_attributes);
    return std::move(forward->results);
  });
  const auto [recording, wrote, effects] = remember([&] {
    return std::tuple(forward.value().recording, nn::sum_of_versions(arguments) != versions,
                      std::move(forward_effects));
  });
  if (recording) {
    inputs.numbers = recording->numbers;
    return run({options_, body_, module, inputs, recording}, arguments, extent);
  }
  TORCH_CHECK(forward || !wrote, "region ", graphs.report.name,
              " ran eagerly and wrote to an argument, which a checkpoint cannot repeat; let it "
              "write to a clone, or make it with enable = false");
  if (!forward) {
    const OutsideCheckpoint outside;
    effects.repeat();
  }
  ++graphs.report.fallbacks;
  if (forward) {
    const bool saves_memory = recomputes() || around.lineage != nullptr;
    graphs.warn_once(fmt::format("runs eagerly{}: {}",
                                 saves_memory ? ", and keeps its activations" : "",
                                 forward->interruption));
  }
  return results;
}

bool Region::Impl::reports_obstacle(const CallInputs& inputs) {
  const char* obstacle = find_obstacle(inputs, options_.captures);
  if (obstacle != nullptr) cache().warn_once(fmt::format("runs eagerly {}", obstacle));
  return obstacle != nullptr;
}

bool Region::Impl::recomputes() const {
  const auto [mode, budget] = options_.recompute;
  return at::GradMode::is_enabled() && mode != Recompute::Mode::kFused &&
         (mode != Recompute::Mode::kBudget || budget < 1);
}

Tensors Region::Impl::run(const RegionCall& call, const Tensors& arguments,
                          Program::Extent extent) {
  GraphCache& graphs = cache();
  const CallInputs& inputs = call.inputs;
  // A recomputation must save what its forward saved, so it takes that call's graph.
  Symbols symbols;
  bool is_recomputation = true;
  const GraphCache::Entry entry = remember([&]() -> GraphCache::Entry {
    is_recomputation = false;
    return reports_obstacle(inputs) ? nullptr : graphs.find_or_compile(call, symbols);
  });
  if (!entry || !entry->program) return fall_back(entry, call, arguments);
  if (!entry->shortfall.empty()) {
    ++graphs.report.fallbacks;
    graphs.warn_once(entry->shortfall);
  }
  if (std::string why;
      is_recomputation && !entry->guards.check_recomputation(inputs, symbols, &why)) {
    TORCH_CHECK(false, "region ", graphs.report.name,
                " is being recomputed, but since its forward ", why);
  }
  if (options_.verify && !is_recomputation) {
    const std::string difference = find_difference(
        {call.body(entry->dynamic_numbers), call.module, options_, entry->trace, *entry->program},
        arguments, symbols);
    if (!difference.empty()) {
      throw MismatchError(
          fmt::format("region {} differs from eager code: {}", graphs.report.name, difference));
    }
  }
  graphs.count_rows(*entry, symbols);
  Tensors outputs = entry->program->call(inputs, symbols, extent);
  repeat_attribute_use(entry->trace, inputs.module, symbols);
  return outputs;
}

Tensors Region::Impl::run_eagerly(const Body& body, nn::Module& module,
                                  const Tensors& arguments) const {
  if (!recomputes()) return body(module, arguments);
  const auto [mode, budget] = options_.recompute;
  // With no graph to cut, a budget is met by whichever way is nearer to it.
  const Keep keep =
      mode == Recompute::Mode::kBudget && budget < 0.5 ? Keep::kNothing : Keep::kCostly;
  return checkpoint([body, &module](const Tensors& in) { return body(module, in); }, arguments,
                    keep);
}

Tensors Region::Impl::fall_back(const GraphCache::Entry& entry, const RegionCall& call,
                                const Tensors& arguments) {
  GraphCache& graphs = cache();
  Tensors outputs;
  try {
    outputs = run_eagerly(call.body(), call.module, arguments);
  } catch (...) {
    graphs.forget(entry);  // The fault was this call's, and says nothing of others.
    throw;
  }
  ++graphs.report.fallbacks;
  if (entry) graphs.warn_once(entry->shortfall);
  return outputs;
}

bool Region::Impl::is_cached(nn::Module& module, const Tensors& arguments) {
  if (!options_.capture_lists.empty()) list_captures();
  const CallInputs inputs(arguments, module, options_.captures);
  return find_obstacle(inputs, options_.captures) == nullptr && cache().admits(inputs);
}

std::vector<RegionReport> Region::Impl::reports() const {
  std::vector<RegionReport> used;
  for (const GraphCache& graphs : std::views::reverse(caches_)) {
    if (graphs.report.calls > 0) used.push_back(graphs.report);
  }
  return used;
}

Region::Region(const std::string& name, RegionOptions options, Body body)
    : impl_(std::make_unique<Impl>(name, std::move(options), std::move(body))) {}

Region::Region(const std::string& name, std::function<Tensors(const Tensors&)> function,
               RegionOptions options)
    : Region(name, std::move(options),
             [function = std::move(function)](nn::Module&, const Tensors& arguments) {
               return function(arguments);
             }) {
  impl_->is_method = false;
}

Region::Region(const Region& other) : impl_(std::make_unique<Impl>(*other.impl_)) {}
Region::Region(Region&& other) noexcept = default;
Region::~Region() = default;

Region& Region::operator=(Region other) noexcept {
  impl_ = std::move(other.impl_);
  return *this;
}

Tensors Region::operator()(const Tensors& arguments) {
  static struct NoModule final : nn::Module {  // Unlike a plain Module, it is not pure.
  } none;
  return impl_->call(none, arguments);
}

Tensors Region::operator()(nn::Module& module, const Tensors& arguments) {
  return impl_->call(module, arguments);
}

bool Region::is_cached(nn::Module& module, const Tensors& arguments) const {
  return impl_->is_cached(module, arguments);
}

std::vector<RegionReport> Region::reports() const { return impl_->reports(); }

}  // namespace switchyard::compile
