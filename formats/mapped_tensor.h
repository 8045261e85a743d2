#pragma once

#include <ATen/ATen.h>

#include <cstring>
#include <memory>

#include "base/files.h"

namespace switchyard::formats {

// A read-only tensor over the bytes of `file` from `offset` on. The caller has checked the bounds.
inline at::Tensor mapped_tensor(const std::shared_ptr<MappedFile>& file, size_t offset,
                                at::IntArrayRef shape, at::ScalarType dtype) {
  char* data = const_cast<char*>(file->bytes().data()) + offset;
  if (offset % at::elementSize(dtype) == 0) {
    return at::from_blob(data, shape, [file](void*) {}, at::TensorOptions(dtype));
  }
  at::Tensor aligned = at::empty(shape, dtype);
  if (aligned.numel() > 0) std::memcpy(aligned.data_ptr(), data, aligned.nbytes());
  return aligned;
}

// The bytes of a contiguous CPU tensor.
inline std::string_view bytes_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "bytes_of needs a contiguous CPU tensor");
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace switchyard::formats
