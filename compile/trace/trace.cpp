#include "compile/trace/trace.h"

#include "base/error.h"
#include "compile/checkpoint.h"
#include "compile/trace/tracer.h"

namespace switchyard::compile {
namespace {

template <typename Members, typename T>
size_t place_of(const Members& members, const T& item, const std::string& otherwise) {
  const auto found =
      std::ranges::find(members, &item, [](const auto& m) -> const T* { return m.item; });
  if (found == members.end()) throw Untraceable(otherwise);
  return found - members.begin();
}

// Notes what the code does with its module. Attributes keep their real values throughout.
class ModuleRecorder final : public nn::Listener {
 public:
  ModuleRecorder(const nn::Contents& module, bool all_dynamic, Tracer& tracer, Trace& trace)
      : module_(module), all_dynamic_(all_dynamic), tracer_(tracer), trace_(trace) {}

  c10::Scalar read(const nn::AttrBase& attr) override {
    if (tracer_.in_backward()) throw Untraceable("its backward reads the attribute " + attr.name());
    const size_t place =
        place_of(module_.attrs, attr, "it reads " + attr.name() + " of another module");
    if (!values_.contains(place)) values_[place] = first_read(attr, place);
    return values_[place];
  }

  void write(const nn::AttrBase& attr, const c10::Scalar& value) override {
    if (tracer_.in_backward()) throw Untraceable("its backward sets the attribute " + attr.name());
    const size_t place =
        place_of(module_.attrs, attr, "it sets " + attr.name() + " of another module");
    values_[place] = value;
    trace_.attr_writes.push_back({place, tracer_.to_argument(value)});
  }

  void run_hooks(const nn::Module& module, nn::HookKind kind, at::TensorList tensors) override {
    const size_t place = place_of(module_.modules, module, "it calls a layer of another module");
    trace_.modules_called.insert(place);
    if (!module.has_hooks(kind)) return;
    if (!trace_.attr_writes.empty() && !tracer_.in_backward()) {
      throw Untraceable("a hook runs after it sets an attribute, and would see the old value");
    }
    tracer_.record_hooks({place, kind}, tensors);
  }

  c10::Scalar read_number(size_t number, const c10::Scalar& value, const std::string& name,
                          bool dynamic) {
    const int symbol = dynamic ? add_symbol(value, name) : -1;
    trace_.number_reads.push_back({number, name, value, symbol});
    return as_traced(value, symbol);
  }

 private:
  c10::Scalar first_read(const nn::AttrBase& attr, size_t place) {
    const int symbol = attr.is_dynamic() || all_dynamic_
                           ? add_symbol(attr.peek(), "attribute " + module_.attrs[place].name)
                           : -1;
    trace_.attr_reads.push_back({place, attr.bits(), symbol});
    return as_traced(attr.peek(), symbol);
  }

  // -1 if the value has to stay static.
  int add_symbol(const c10::Scalar& value, const std::string& source) {
    if (value.isBoolean() || trace_.fixed.contains(source)) return -1;
    return trace_.env->add_symbol(bits_of(value), source, {-Expr::kHuge, Expr::kHuge}, false);
  }

  c10::Scalar as_traced(const c10::Scalar& value, int symbol) const {
    if (symbol < 0) return value;
    return value.isFloatingPoint() ? c10::Scalar(to_sym_float({symbol}, trace_.env))
                                   : c10::Scalar(to_sym_int(trace_.env->expr(symbol), trace_.env));
  }

  const nn::Contents& module_;
  bool all_dynamic_;
  Tracer& tracer_;
  Trace& trace_;
  std::map<size_t, c10::Scalar> values_;
};

// Gives each input's dynamic dimensions their symbols.
std::vector<Layout> lay_out_inputs(Trace& trace) {
  std::vector<Layout> layouts;
  for (const InputSpec& spec : trace.signature) {
    std::vector<int>& symbols = trace.symbols.emplace_back();
    Sizes sizes;
    for (size_t d = 0; d < spec.dims.size(); ++d) {
      const auto& [size, dynamic, marked, bounds] = spec.dims[d];
      const Expr::Range range{static_cast<double>(bounds.min), static_cast<double>(bounds.max)};
      const bool open = dynamic && !trace.fixed.contains(spec.dim_name(d));
      symbols.push_back(open ? trace.env->add_symbol(size, spec.dim_name(d), range, marked) : -1);
      sizes.push_back(open ? trace.env->expr(symbols.back()) : size);
    }
    layouts.push_back(Layout::dense(std::move(sizes), spec.order));
  }
  return layouts;
}

// `culprit` is set to the operator that failed, if one did.
void run_traced(const Body& body, nn::Module& module, const RegionOptions& options, Trace& trace,
                std::string& culprit) {
  const OutsideCheckpoint outside;
  const std::vector<Layout> layouts = lay_out_inputs(trace);
  const nn::Contents& contents = module.contents();
  const size_t first_capture = layouts.size() - options.captures.size();
  const size_t num_arguments = first_capture - contents.parameters.size();
  std::optional<c10::InferenceMode> with_versions;  // A view of a capture needs them.
  if (c10::InferenceMode::is_enabled()) {
    with_versions.emplace(false);
    at::GradMode::set_enabled(false);
  }
  Tracer tracer(trace.env, culprit);
  nn::ScopedBinding binding;
  Tensors arguments;
  for (size_t i = 0; i < first_capture; ++i) {
    const InputSpec& spec = trace.signature[i];
    const bool is_alias = spec.first_alias != i;
    Tensor input = tracer.add_input(
        {is_alias ? at::ScalarType::Undefined : spec.dtype, spec.device, layouts[i]},
        spec.requires_grad, /*may_be_computed=*/i < num_arguments);
    if (spec.grad_dtype && !is_alias) input.set_grad_dtype(spec.grad_dtype);
    if (is_alias) input = arguments[spec.first_alias];
    if (i < num_arguments) {
      arguments.push_back(std::move(input));
    } else {
      binding.bind(*contents.parameters[i - num_arguments].item, std::move(input));
    }
  }
  for (size_t i = 0; i < options.captures.size(); ++i) {
    tracer.add_captured_input(options.captures[i], layouts[first_capture + i]);
  }
  ModuleRecorder recorder(contents, options.dynamic_attributes, tracer, trace);
  const nn::ScopedListener listening(&recorder);
  Tensors bound;
  bound.reserve(contents.parameters.size());
  for (const auto& parameter : contents.parameters) bound.push_back(**parameter.item);
  const Tensors outputs = body(module, arguments);
  for (size_t p = 0; p < bound.size(); ++p) {
    if (!bound[p].is_same(**contents.parameters[p].item))
      throw Untraceable("it rebinds the parameter " + contents.parameters[p].name);
  }
  trace.joint = tracer.finish(outputs);
  std::ranges::move(tracer.watches, std::back_inserter(trace.watches));
}

}  // namespace

c10::Scalar trace_number(size_t number, const c10::Scalar& value, const std::string& name,
                         bool dynamic) {
  auto* recorder = dynamic_cast<ModuleRecorder*>(nn::Listener::current());
  TORCH_INTERNAL_ASSERT(recorder != nullptr, "no code is being traced");
  return recorder->read_number(number, value, name, dynamic);
}

Trace trace(const Body& body, nn::Module& module, const Signature& signature,
            const RegionOptions& options) {
  std::map<std::string, std::string> fixed;
  // LibTorch has many ways to fail on a symbol. Only a try without tells those from other faults.
  std::optional<Trace> first_failure;
  std::string blamed_on_marks;
  while (true) {
    Trace attempt{.signature = signature, .fixed = fixed, .watches = options.watches};
    std::string culprit;
    try {
      run_traced(body, module, options, attempt, culprit);
    } catch (const Specialization& request) {
      for (const std::string& source : request.sources) fixed.emplace(source, request.what());
      continue;
    } catch (const FixedDimensionError&) {
      throw;
    } catch (const Untraceable& error) {
      attempt.obstacle = error.what();
      return attempt;
    } catch (const std::exception& error) {
      attempt.obstacle = first_line(error);
      const std::string why = fmt::format("{} cannot take a dynamic size ({})",
                                          culprit.empty() ? "the code" : culprit, attempt.obstacle);
      std::vector<std::string> sources = attempt.env->sources(/*marked=*/false);
      if (sources.empty()) {
        sources = attempt.env->sources(/*marked=*/true);
        blamed_on_marks = fmt::format("{}, as in {}", why, fmt::join(sources, " and "));
      }
      if (!first_failure) first_failure = std::move(attempt);
      if (sources.empty()) return std::move(*first_failure);
      for (const std::string& source : sources) fixed.emplace(source, why);
      continue;
    }
    if (!blamed_on_marks.empty()) throw FixedDimensionError(blamed_on_marks);
    // Every traced tensor and symbol holds the environment.
    if (attempt.env.use_count() > 1)
      attempt.obstacle = "it stores a tensor or a size that outlives its trace, so it is not pure";
    return attempt;
  }
}

}  // namespace switchyard::compile
