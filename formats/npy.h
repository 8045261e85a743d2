// One-dimensional integer tensors as .npy files.
#pragma once

#include <ATen/ATen.h>

#include "base/files.h"

namespace switchyard::formats {

// A read-only window on the mapped file, in the file's own integer type.
at::Tensor read_npy(const fs::path& path);

void write_npy(const fs::path& path, const at::Tensor& values);

}  // namespace switchyard::formats
