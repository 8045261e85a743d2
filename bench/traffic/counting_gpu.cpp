#include "bench/traffic/counting_gpu.h"

#include <torch/library.h>

#include <set>

#include "tests/gpu/host_device.h"

namespace switchyard::bench {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;
using Values = at::ArrayRef<IValue>;

Tally tally;

// Large blocks get no pages until they are written, and floats never are.
class UntouchedMemory final : public c10::Allocator {
 public:
  explicit UntouchedMemory(at::Device device) : device_(device) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::calloc(bytes + 1, 1);
    TORCH_CHECK(data != nullptr, "cannot reserve ", bytes, " bytes");
    return {data, data, &std::free, device_};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  at::Device device_;
};

std::vector<Tensor> tensors_in(Values values) {
  std::vector<Tensor> all;
  for (const IValue& value : values) {
    test::map_tensors(value,
                      [&](const Tensor& x) { return x.defined() ? all.emplace_back(x) : x; });
  }
  return all;
}

// An element that broadcasting repeats is read once.
int64_t bytes_of(Values values) {
  int64_t total = 0;
  for (const Tensor& x : tensors_in(values)) {
    int64_t bytes = x.is_cpu() ? 0 : x.element_size();
    for (int64_t d = 0; d < x.dim(); ++d) bytes *= x.stride(d) == 0 ? 1 : x.size(d);
    total += bytes;
  }
  return total;
}

void count(Work& work, int64_t bytes) {
  ++work.launches;
  work.bytes += bytes;
}

// Kernels tell profilers of their launch: a generated one of its bytes, a hand-written one of its
// arguments.
struct Launch {
  std::string name;
  Stack inputs;
};
Launch latest;

std::unique_ptr<at::ObserverContext> note_launch(const at::RecordFunction& call) {
  const auto inputs = call.inputs();
  if (!call.operator_name()) latest = {call.name(), Stack(inputs.begin(), inputs.end())};
  return nullptr;
}

void count_launch() {
  // The arguments that a hand-written kernel both reads and writes.
  static const std::map<std::string, std::vector<size_t>> kInPlace = {
      {"adamw", {1, 3, 4}}, {"to_gradient", {0}}, {"to_weighted_gradient", {0}}, {"add_rows", {0}}};
  const auto [name, inputs] = std::exchange(latest, {});
  int64_t bytes = inputs[0].isInt() ? inputs[0].toInt() : bytes_of(inputs);
  if (kInPlace.contains(name)) {
    for (const size_t i : kInPlace.at(name)) bytes += bytes_of(inputs[i]);
  }
  // These write only dropped rows and the matrices of idle experts, and there are none.
  if (name.starts_with("clear_")) bytes = 0;
  count(tally.memory_bound[name], bytes);
}

class CountingGpu final : public kernels::Gpu {
 public:
  CountingGpu() : Gpu({"NVIDIA H100 80GB HBM3", "0", 90, int64_t{81559} << 20}) {}

  kernels::GpuModule load(const std::string& /*source*/) override {
    return [](const std::string& /*kernel*/) { return [](int64_t, void**) { count_launch(); }; };
  }
  int64_t peak_bytes() const override { return 0; }
};

Tensor count_copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() > 0) count(tally.memory_bound["copy"], bytes_of({from, to}));
  if (from.device() != to.device() || !to.is_floating_point())
    test::copy_on_host(from, to, non_blocking);
  return to;
}

void choose_at_random(const Tensor& scores, const Tensor& indices) {
  static std::map<std::pair<std::vector<int64_t>, int64_t>, Tensor> choices;
  Tensor& choice = choices[{scores.sizes().vec(), indices.size(-1)}];
  if (!choice.defined()) choice = std::get<1>(at::rand(scores.sizes()).topk(indices.size(-1)));
  test::on_host(indices).copy_(choice);
}

// The results of the operators that LibTorch cannot size without CUDA. Empty for any other.
Stack results_of_cuda_operator(std::string_view name, Values given) {
  const auto x = [&](size_t i) { return given[i].toTensor(); };
  if (name == "aten::_grouped_mm") {
    return {x(1).dim() == 2 ? x(0).new_empty({x(2).numel(), x(0).size(0), x(1).size(1)})
                            : x(0).new_empty({x(0).size(0), x(1).size(2)})};
  }
  if (name == "aten::_flash_attention_forward") {
    return {at::empty_like(x(0)), x(0).new_empty(x(0).select(-1, 0).mT().sizes(), at::kFloat),
            Tensor(), Tensor(), Tensor()};
  }
  if (name == "aten::_flash_attention_backward")
    return {at::empty_like(x(1)), at::empty_like(x(2)), at::empty_like(x(3))};
  return {};
}

// Leaves the results on the stack. LibTorch has sized those of nearly all operators by now, and
// passes them as arguments.
void run_without_floats(const c10::OperatorHandle& op, const Stack& given, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Stack results = results_of_cuda_operator(schema.name(), given);
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite()) results.push_back(given[i]);
  }
  const auto is_sized_float = [](const Tensor& x) {
    return x.is_floating_point() && x.numel() > 0;
  };
  if (std::ranges::none_of(tensors_in(results), is_sized_float))
    return test::run_on_host(op, stack);
  if (schema.name() == "aten::topk") choose_at_random(given[0].toTensor(), results[1].toTensor());
  torch::jit::drop(*stack, given.size());
  stack->insert(stack->end(), results.begin(), results.end());
}

void count_operator(const c10::OperatorHandle& op, Stack* stack) {
  static const std::set<std::string> kComputeBound = {"aten::mm",
                                                      "aten::addmm",
                                                      "aten::bmm",
                                                      "aten::_grouped_mm",
                                                      "aten::_flash_attention_forward",
                                                      "aten::_flash_attention_backward"};
  static const std::set<std::string> kPicking = {"aten::gather", "aten::index_select"};
  static const std::set<std::string> kFilling = {"aten::fill_", "aten::zero_"};
  const c10::FunctionSchema& schema = op.schema();
  const Stack given = torch::jit::last(*stack, schema.arguments().size()).vec();
  run_without_floats(op, given, stack);

  const std::string& name = schema.name();
  const int64_t written = bytes_of(torch::jit::last(*stack, schema.returns().size()));
  int64_t bytes = written;
  for (size_t i = 0; i < given.size(); ++i) {
    if (schema.arguments()[i].is_out() || kFilling.contains(name)) continue;
    bytes += i == 0 && kPicking.contains(name) ? written : bytes_of(given[i]);
  }
  count((kComputeBound.contains(name) ? tally.compute_bound : tally.memory_bound)[name], bytes);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", count_copy);
  // Its default for other devices than CUDA is a loop.
  library.impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<&count_operator>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&count_operator>());
}

at::Device install_counting_gpu() {
  test::install_host_device(*new UntouchedMemory(test::host_device()),
                            *new UntouchedMemory(at::kCPU), *new CountingGpu);
  at::addGlobalCallback(at::RecordFunctionCallback(note_launch)
                            .needsInputs(true)
                            .scopes({at::RecordScope::FUNCTION}));
  return test::host_device();
}

Tally take_tally() { return std::exchange(tally, {}); }

}  // namespace switchyard::bench
