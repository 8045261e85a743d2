#include "compile/region.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>

#include <ranges>
#include <unordered_set>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "compile/checkpoint.h"
#include "compile/program.h"
#include "compile/tracer.h"

namespace switchyard::compile {
namespace {

// A trace would run the hook's operators into the graph, and autograd would then run them again.
bool has_gradient_hook(const Tensor& tensor) {
  return !torch::autograd::impl::hooks(tensor).empty();
}

bool is_autocast_on() {
  const c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  return !excluded.has(c10::DispatchKey::AutocastCPU) ||
         !excluded.has(c10::DispatchKey::AutocastCUDA);
}

void warn_once(std::vector<std::string>& warned, const std::string& message) {
  if (std::ranges::count(warned, message) > 0) return;
  warned.push_back(message);
  log::warn("{}", message);
}

}  // namespace

struct Region::Entry {
  Guards guards;
  std::shared_ptr<const Program> program;  // Null if the code could not be traced.
  std::string shortfall;                   // Why this is not a fully compiled program.
};

Region::Region(const std::string& name, RegionOptions options, Body body)
    : options_(std::move(options)), body_(std::move(body)) {
  std::unordered_set<const c10::TensorImpl*> seen;  // A tied weight is listed once per use.
  std::erase_if(options_.captures,
                [&](const Tensor& x) { return !seen.insert(x.unsafeGetTensorImpl()).second; });
  caches_[0].report.name = name;
  caches_[1].report.name = name + "/eval";
}

Region::Region(const std::string& name, std::function<Tensors(const Tensors&)> function,
               RegionOptions options)
    : Region(name, std::move(options),
             [function = std::move(function)](nn::Module&, const Tensors& arguments) {
               return function(arguments);
             }) {}

Tensors Region::operator()(const Tensors& arguments) {
  nn::Module none;
  return (*this)(none, arguments);
}

Tensors Region::operator()(nn::Module& module, const Tensors& arguments) {
  // Inside another region's trace, the code simply joins that graph.
  if (!options_.enable || Tracer::current() != nullptr) return body_(module, arguments);

  CallInputs inputs{arguments, arguments.size(), module.contents()};
  for (const nn::Parameter* slot : inputs.module.parameters) inputs.tensors.push_back(**slot);
  inputs.tensors.insert(inputs.tensors.end(), options_.captures.begin(), options_.captures.end());

  Cache& cache = caches_[at::GradMode::is_enabled() ? 0 : 1];
  RegionReport& report = cache.report;
  ++report.calls;
  // A recomputation must save what its forward saved, so it takes that call's graph.
  std::vector<int64_t> symbols;
  bool selected = false;
  const auto entry = remember([&] {
    selected = true;
    return select(cache, module, inputs, symbols);
  });
  if (!entry || !entry->shortfall.empty()) ++report.fallbacks;
  if (!entry || !entry->program) {
    Tensors outputs = body_(module, arguments);  // If the code is at fault, this says how.
    if (entry) warn_once(cache.warned, entry->shortfall);
    return outputs;
  }
  if (!entry->shortfall.empty()) warn_once(cache.warned, entry->shortfall);

  if (std::string why; !selected && !entry->guards.check(inputs, symbols, &why)) {
    TORCH_CHECK(false, "region ", report.name, " is being recomputed, but since its forward ", why);
  }
  if (!symbols.empty()) {
    const int64_t rows = std::ranges::max(symbols);
    const auto [least, most] = report.rows.value_or(std::pair(rows, rows));
    report.rows = {std::min(least, rows), std::max(most, rows)};
  }
  return entry->program->call(inputs.tensors, std::move(symbols));
}

// Sets `symbols` for the entry that it returns. Null means that this call runs eagerly.
std::shared_ptr<const Region::Entry> Region::select(Cache& cache, nn::Module& module,
                                                    const CallInputs& inputs,
                                                    std::vector<int64_t>& symbols) {
  RegionReport& report = cache.report;
  if (inputs.module.hooked || std::ranges::any_of(options_.captures, has_gradient_hook)) {
    warn_once(cache.warned,
              fmt::format("region {} runs eagerly while hooks are attached", report.name));
    return nullptr;
  }
  if (is_autocast_on()) {
    warn_once(cache.warned, fmt::format("region {} runs eagerly under autocast", report.name));
    return nullptr;
  }
  for (const auto& entry : std::views::reverse(cache.entries)) {
    if (entry->guards.check(inputs, symbols)) return entry;
  }
  if (std::ssize(cache.entries) > options_.recompile_limit) {
    warn_once(
        cache.warned,
        fmt::format("region {} has reached its limit of {} recompiles; calls that fit none of "
                    "its graphs run eagerly",
                    report.name, options_.recompile_limit));
    return nullptr;
  }
  if (!cache.entries.empty()) {
    cache.entries.back()->guards.check(inputs, symbols, &report.recompiles.emplace_back());
    log::info("recompiling region {}: {}", report.name, report.recompiles.back());
  }
  const auto& entry = cache.entries.emplace_back(compile(cache, module, inputs));
  const Bindings sizes = entry->guards.env()->hints();
  symbols.assign(sizes.begin(), sizes.end());
  return entry;
}

std::shared_ptr<const Region::Entry> Region::compile(Cache& cache, nn::Module& module,
                                                     const CallInputs& inputs) {
  const std::string& name = cache.report.name;
  auto entry = std::make_shared<Entry>(Guards(inputs, module));
  JointGraph joint;
  try {
    joint = trace(entry->guards, module, inputs);
  } catch (const FixedDimensionError& error) {
    throw FixedDimensionError(fmt::format("region {}: {}", name, error.what()));
  } catch (const std::exception& error) {
    entry->shortfall = fmt::format("region {} runs eagerly: {}", name, first_line(error));
    return entry;
  }
  const ShapeEnv& env = *entry->guards.env();
  try {
    entry->program = std::make_shared<Program>(joint, inputs.num_arguments, env.hints(), true);
  } catch (const HostCompilerError& error) {
    entry->shortfall = fmt::format("region {} runs without fused kernels: {}", name, error.what());
    entry->program = std::make_shared<Program>(joint, inputs.num_arguments, env.hints(), false);
  }
  ++cache.report.traces;
  cache.report.kernels = entry->program->num_kernels();
  if (environment("SWITCHYARD_DEBUG") == "compile") {
    log::info("region {}\nsymbols: {}", name, env.legend());
    for (const Condition& guard : env.guards()) log::info("guard: {}", guard.str());
    log::info("{}", entry->program->describe());
  }
  return entry;
}

JointGraph Region::trace(Guards& guards, nn::Module& module, const CallInputs& inputs) const {
  const OutsideCheckpoint outside;
  Tracer tracer(guards.env());
  const std::vector<nn::Parameter*>& slots = inputs.module.parameters;
  nn::ScopedBinding binding;
  Tensors arguments;
  for (size_t i = 0; i < inputs.num_arguments + slots.size(); ++i) {
    Tensor input =
        tracer.add_input(inputs.tensors[i], guards.sizes(i), is_trained(inputs.tensors[i]));
    if (i < inputs.num_arguments) {
      arguments.push_back(std::move(input));
    } else {
      binding.bind(*slots[i - inputs.num_arguments], std::move(input));
    }
  }
  for (const Tensor& capture : options_.captures) tracer.add_captured_input(capture);

  std::vector<const nn::AttrBase*> reads;
  const auto stop_recording = c10::make_scope_exit(
      [outer = nn::AttrBase::record_reads(&reads)] { nn::AttrBase::record_reads(outer); });
  JointGraph joint = tracer.finish(body_(module, arguments));

  const std::vector<std::string> names = module.attr_names();
  for (size_t i = 0; i < names.size(); ++i) {
    const nn::AttrBase* attr = inputs.module.attrs[i];
    if (std::erase(reads, attr) > 0) guards.add_attr(i, names[i], attr->peek());
  }
  if (!reads.empty()) throw Untraceable("it reads " + reads[0]->name() + " of another module");
  if (std::ranges::count(joint.outputs, kNoValue, &View::value) > 0) {
    throw Untraceable("it returns an undefined tensor");
  }
  return joint;
}

std::vector<RegionReport> Region::reports() const {
  std::vector<RegionReport> used;
  for (const Cache& cache : caches_) {
    if (cache.report.calls > 0) used.push_back(cache.report);
  }
  return used;
}

Json to_json(const std::vector<RegionReport>& reports) {
  Json regions = Json::array();
  for (const RegionReport& report : reports) {
    Json region = {{"name", report.name},       {"calls", report.calls},
                   {"traces", report.traces},   {"fallbacks", report.fallbacks},
                   {"kernels", report.kernels}, {"recompiles", Json::array()}};
    for (const std::string& reason : report.recompiles)
      region["recompiles"].push_back({{"reason", reason}});
    if (report.rows) {
      region["rows_min"] = report.rows->first;
      region["rows_max"] = report.rows->second;
    }
    regions.push_back(std::move(region));
  }
  return regions;
}

}  // namespace switchyard::compile
