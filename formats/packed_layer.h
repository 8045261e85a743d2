// The tensors that stand for one rounded matrix in a Hugging Face folder.
#pragma once

#include "formats/quantized_weight.h"
#include "formats/safetensors.h"
#include "formats/window.h"

namespace switchyard::formats {

// formats/gptq.h and formats/compressed_tensors.h describe them.
enum class Packing : uint8_t {
  kGptq,            // Stores each zero point less one, so none can be 0.
  kGptqIndexed,     // The same, with the group of each input.
  kGptqPlainZeros,  // Stores them as they are.
  kAwq,
  kCompressed,
  kCompressedBytes,  // An int8 for each integer.
};

using Parts = std::map<std::string, Tensor>;  // By what follows the layer's name.

struct PackedLayer {
  std::vector<TensorEntry> entries() const;  // Of the parts.
  Parts pack(const QuantizedWeight& weight) const;

  // Gives a file's parts the shapes of entries(), or rejects them, calling the layer `name`. Scales
  // may be floats of any width, and keep it. The functions below need what this returns.
  Parts checked(Parts parts, const std::string& name) const;
  QuantizedWeight unpack(const Parts& parts) const;
  Tensor read(const Parts& parts, const Window& window) const;  // float32.

  int64_t groups_down() const;
  int64_t groups_across() const;

  Packing packing;
  Scheme scheme;
  int64_t outputs;
  int64_t inputs;
};

}  // namespace switchyard::formats
