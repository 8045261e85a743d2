#include "formats/packed_layer.h"

#include "base/error.h"
#include "formats/compressed_tensors.h"
#include "formats/gptq.h"

namespace switchyard::formats {
namespace {

struct Codec {
  decltype(&gptq_entries) entries;
  decltype(&pack_gptq) pack;
  decltype(&check_gptq) check;
  decltype(&unpack_gptq) unpack;
};

Codec codec_of(Packing packing) {
  if (packing == Packing::kCompressed || packing == Packing::kCompressedBytes)
    return {compressed_entries, pack_compressed, check_compressed, unpack_compressed};
  return {gptq_entries, pack_gptq, check_gptq, unpack_gptq};
}

bool is_wide_float(at::ScalarType type) {
  return at::isFloatingType(type) && at::elementSize(type) > 1;
}

std::vector<int64_t> squeezed(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

int64_t PackedLayer::groups_down() const {
  return (outputs - 1) / scheme.weights.height(outputs) + 1;
}

int64_t PackedLayer::groups_across() const {
  return (inputs - 1) / scheme.weights.width(inputs) + 1;
}

std::vector<TensorEntry> PackedLayer::entries() const { return codec_of(packing).entries(*this); }

Parts PackedLayer::pack(const QuantizedWeight& weight) const {
  QuantizedWeight host = weight;
  for (const auto& [name, part] : QuantizedWeight::kParts) {
    if ((host.*part).defined()) host.*part = (host.*part).cpu();
  }
  return codec_of(packing).pack(*this, host);
}

Parts PackedLayer::checked(Parts parts, const std::string& name) const {
  for (const TensorEntry& entry : entries()) {
    Tensor& part = parts.at(entry.name);
    const at::ScalarType type = part.scalar_type();
    if ((type != entry.dtype && !(is_wide_float(type) && is_wide_float(entry.dtype))) ||
        squeezed(part.sizes().vec()) != squeezed(entry.shape)) {
      reject("{}.{} is {} {}, but a weight of shape [{}, {}] in {} needs {} {}", name, entry.name,
             c10::getDtypeNames(type).first, part.sizes().vec(), outputs, inputs, scheme.name(),
             c10::getDtypeNames(entry.dtype).first, entry.shape);
    }
    part = part.reshape(entry.shape);
  }
  codec_of(packing).check(*this, parts, name);
  return parts;
}

QuantizedWeight PackedLayer::unpack(const Parts& parts) const {
  return codec_of(packing).unpack(*this, parts, {0, outputs});
}

Tensor PackedLayer::read(const Parts& parts, const Window& window) const {
  QuantizedWeight rows = codec_of(packing).unpack(*this, parts, window.rows);
  Encoding& encoding = rows.scheme.weights;
  const Tensor groups = window.rows.indices().floor_divide(encoding.height(outputs));
  for (Tensor* each : {&rows.scales, &rows.zeros}) {
    if (each->defined()) *each = each->to(at::kFloat).index_select(0, groups);
  }
  encoding = {encoding.grid, encoding.bits, encoding.width(inputs)};
  return window.columns.of(rows.dequantize(), 1);
}

}  // namespace switchyard::formats
