// cuDNN's back end, in which everything is a descriptor with attributes. The front end, which
// builds attention's graph and checks that cuDNN supports it, is part of LibTorch and is the real
// one. Here every graph has one engine, and running it checks the memory of its tensors.
#include <cudnn.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "tests/cuda/stand_in/calls.h"
#include "tests/cuda/stand_in/gpus.h"
#include "tests/cuda/stand_in/streams.h"

using namespace switchyard::stand_in;

namespace {

template <typename Body>
cudnnStatus_t cudnn_call(const char* function, const Body& body) {
  return serve(function, CUDNN_STATUS_BAD_PARAM, body);
}

struct Dnn {
  static constexpr const char* kName = "cuDNN handle";
  int gpu;
  cudaStream_t stream = nullptr;
};
using DnnHandles = Handles<cudnnHandle_t, Dnn>;

// A descriptor keeps copies of those that it is given, which may then be destroyed.
struct Descriptor {
  static constexpr const char* kName = "descriptor";
  using Name = cudnnBackendAttributeName_t;

  template <typename T>
  std::vector<T> list(Name name) const {
    demand(values.contains(name), "attribute {} is not set", static_cast<int>(name));
    const std::string& bytes = values.at(name);
    std::vector<T> items(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void*>(items.data()), bytes.data(), bytes.size());
    return items;
  }
  bool flag(Name name) const { return values.contains(name) && values.at(name)[0] != 0; }

  cudnnBackendDescriptorType_t type;
  bool is_final = false;
  std::map<Name, std::string> values;
  std::multimap<Name, std::shared_ptr<const Descriptor>> parts;
};
using Descriptors = Handles<cudnnBackendDescriptor_t, Descriptor>;

size_t value_bytes(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR:
      return 1;
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
      return 8;
    default:  // The others are float32, int32 and enumerations.
      return 4;
  }
}

int64_t tensor_element_bytes(cudnnDataType_t type) {
  if (type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16) return 2;
  return type == CUDNN_DATA_INT64 || type == CUDNN_DATA_DOUBLE ? 8 : 4;
}

// Those that are in device memory, by their ids.
void find_tensors(const Descriptor& root, std::map<int64_t, const Descriptor*>& tensors) {
  if (root.type == CUDNN_BACKEND_TENSOR_DESCRIPTOR && !root.flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL) &&
      !root.flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
    tensors[root.list<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)[0]] = &root;
  for (const auto& [name, part] : root.parts) find_tensors(*part, tensors);
}

Bytes tensor_memory(const Descriptor& tensor, const void* start) {
  const auto sizes = tensor.list<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
  const auto strides = tensor.list<int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
  const auto alignment = tensor.list<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)[0];
  demand(Bytes(start, 0).first % alignment == 0, "a tensor is not aligned to {} bytes", alignment);
  int64_t elements = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) elements += (sizes[axis] - 1) * strides[axis];
  const auto type = tensor.list<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)[0];
  return {start, static_cast<size_t>(elements * tensor_element_bytes(type))};
}

// The engine that the heuristics propose for a graph.
Descriptor only_configuration(const Descriptor& heuristics) {
  Descriptor engine{CUDNN_BACKEND_ENGINE_DESCRIPTOR, true};
  engine.parts.emplace(CUDNN_ATTR_ENGINE_OPERATION_GRAPH,
                       heuristics.parts.find(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)->second);
  Descriptor configuration{CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, true};
  configuration.parts.emplace(CUDNN_ATTR_ENGINECFG_ENGINE, std::make_shared<Descriptor>(engine));
  return configuration;
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return cudnn_call(__func__, [&] { *handle = the<DnnHandles>().add({runtime_gpu()}); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return cudnn_call(__func__, [&] { the<DnnHandles>()[handle].stream = stream; });
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return cudnn_call(__func__, [&] { *stream = the<DnnHandles>()[handle].stream; });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  return cudnn_call(__func__, [&] { *descriptor = the<Descriptors>().add({type}); });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return cudnn_call(__func__, [&] { the<Descriptors>().remove(descriptor); });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return cudnn_call(__func__, [&] { the<Descriptors>()[descriptor].is_final = true; });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  return cudnn_call(__func__, [&] {
    Descriptor& descriptor = the<Descriptors>()[handle];
    demand(!descriptor.is_final, "the descriptor has been finalized");
    if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      descriptor.values[name].assign(static_cast<const char*>(values), count * value_bytes(type));
      return;
    }
    for (void* part : std::span(static_cast<void* const*>(values), count))
      descriptor.parts.emplace(name, std::make_shared<Descriptor>(the<Descriptors>()[part]));
  });
}

// What a real engine would work out reads as zero if it is a number, such as the workspace's size,
// and as empty if it is a list, such as its knobs or its notes.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t* count, void* values) {
  return cudnn_call(__func__, [&] {
    const Descriptor& descriptor = the<Descriptors>()[handle];
    std::optional<Descriptor> part;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) part = only_configuration(descriptor);
    if (descriptor.parts.contains(name)) part = *descriptor.parts.find(name)->second;
    const bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
    if (count != nullptr) *count = part || is_number;
    if (wanted == 0) return;
    if (part) the<Descriptors>()[*static_cast<void**>(values)] = *part;
    if (is_number) std::memset(values, 0, value_bytes(type));
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  return cudnn_call(__func__, [&] {
    const Dnn& dnn = the<DnnHandles>()[handle];
    const Descriptor& pack = the<Descriptors>()[variant_pack];
    demand(dnn.gpu == runtime_gpu(), "the handle is of another GPU");
    demand(the<Descriptors>()[plan].is_final && pack.is_final, "a descriptor is not finalized");
    const auto ids = pack.list<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto pointers = pack.list<uintptr_t>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    std::map<int64_t, const Descriptor*> tensors;
    find_tensors(the<Descriptors>()[plan], tensors);

    CudnnGraph graph{};
    Accesses accesses;
    for (const auto& [id, tensor] : tensors) {
      const size_t index = std::ranges::find(ids, id) - ids.begin();
      demand(index < pointers.size(), "tensor {} is given no memory", id);
      accesses.reads.push_back(tensor_memory(*tensor, std::bit_cast<void*>(pointers[index])));
      graph.shapes.push_back(tensor->list<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS));
    }
    graph.place = queue_work(dnn.stream, dnn.gpu, accesses);
    the<Journal>().cudnn_graphs.push_back(std::move(graph));
  });
}

}  // extern "C"
