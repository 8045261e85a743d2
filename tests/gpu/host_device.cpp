#include "tests/gpu/host_device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

namespace switchyard::test {
namespace {

using at::Tensor;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const at::Device kDevice(kType, 0);

std::atomic<int64_t> syncs = 0;
c10::Allocator* device_memory = nullptr;
c10::Allocator* pinned = nullptr;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  at::Device exchangeDevice(at::Device) const override { return kDevice; }
  at::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(at::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void synchronizeStream(const c10::Stream&) const override { ++syncs; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned; }
};

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, device_memory, kKeys, c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, device_memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

// Gives a tensor of the device the content and layout of one of the host.
Tensor to_device(const Tensor& host) {
  if (!host.defined()) return host;
  const Tensor tensor = at::empty_like(host, host.options().device(kDevice));
  on_host(tensor).copy_(host);
  return tensor;
}

// Their results' sizes, or their checks, need values on the host.
bool waits_for_the_device(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  if (name.starts_with("aten::index") && arguments[1].isOptionalTensorList()) {
    return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
      return index.isTensor() && index.toTensor().defined() &&
             index.toTensor().dtype() == at::kBool;
    });
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         (name.starts_with("aten::masked_fill") && arguments[2].isTensor());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("is_set_to", at::native::is_set_to);
}

void install_host_device(c10::Allocator& memory, c10::Allocator& pinned_memory, kernels::Gpu& gpu) {
  static const c10::impl::DeviceGuardImplRegistrar guard(kType, new Guard);
  device_memory = &memory;
  pinned = &pinned_memory;
  c10::register_privateuse1_backend("simulated");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, &memory);
  kernels::set_gpu(kType, &gpu);
}

at::Device host_device() { return kDevice; }

Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  TORCH_CHECK(tensor.storage().nbytes() > 0, "a tensor was used after its memory was freed");
  return at::from_blob(
      const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
      [keep = tensor.storage()](void*) {}, tensor.scalar_type());
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack given = torch::jit::pop(*stack, schema.arguments().size());
  if (waits_for_the_device(op, given)) ++syncs;
  torch::jit::Stack host;
  std::vector<std::pair<Tensor, Tensor>> written;  // On the device, and on the host.
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    TORCH_CHECK(alias == nullptr || alias->isWrite(), "the simulated GPU lacks the view ",
                schema.name());
    host.push_back(map_tensors(given[i], [&](const Tensor& x) {
      TORCH_CHECK(!x.defined() || x.device() == kDevice || (x.dim() == 0 && alias == nullptr),
                  schema.name(), " was given tensors on two devices: its ",
                  schema.arguments()[i].name(), " is on ", x.device());
      if (alias == nullptr) return on_host(x);
      const bool may_grow = schema.arguments()[i].is_out() && x.numel() <= 1;
      return written.emplace_back(x, may_grow ? at::empty({0}, x.scalar_type()) : on_host(x))
          .second;
    }));
    if (given[i].isDevice()) host.back() = at::Device(at::kCPU);
  }
  op.callBoxed(host);
  for (const auto& [tensor, result] : written) {
    if (tensor.sizes() != result.sizes())
      tensor.unsafeGetTensorImpl()->shallow_copy_from(to_device(result).getIntrusivePtr());
    else if (tensor.numel() == 1)
      on_host(tensor).copy_(result);
  }
  for (const c10::IValue& result : host) {
    stack->push_back(map_tensors(result, [&](const Tensor& x) {
      const auto same =
          std::ranges::find_if(written, [&](const auto& pair) { return pair.second.is_same(x); });
      return same == written.end() ? to_device(x) : same->first;
    }));
  }
}

// Only a copy from pinned memory can be queued.
void copy_on_host(const Tensor& from, const Tensor& to, bool non_blocking) {
  const bool is_queued = non_blocking && from.storage().allocator() == pinned;
  if (from.device() != to.device() && !is_queued) ++syncs;
  on_host(to).copy_(on_host(from));
}

int64_t host_syncs() { return syncs; }

}  // namespace switchyard::test
