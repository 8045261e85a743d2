// The header of a safetensors file, read without LibTorch.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace switchyard::formats {

struct StoredTensor {
  std::string name;
  std::string type;  // As the format names it: F32, BF16, I64, ...
  std::vector<int64_t> shape;
  size_t offset;  // In the file.
  size_t bytes;
};

// `bytes` is the whole file, and `name` is for errors. The tensors come in the file's order, and
// fill it exactly, with no gap or overlap.
std::vector<StoredTensor> parse_safetensors(std::string_view bytes, const std::string& name);

}  // namespace switchyard::formats
