#include "formats/safetensors.h"

#include <c10/util/accumulate.h>

#include "base/json.h"
#include "formats/mapped_tensor.h"
#include "formats/safetensors_layout.h"

namespace switchyard::formats {
namespace {

struct TypeName {
  std::string_view name;
  at::ScalarType dtype;
};
constexpr TypeName kTypeNames[] = {{"F64", at::kDouble},
                                   {"F32", at::kFloat},
                                   {"F16", at::kHalf},
                                   {"BF16", at::kBFloat16},
                                   {"I64", at::kLong},
                                   {"I32", at::kInt},
                                   {"I16", at::kShort},
                                   {"I8", at::kChar},
                                   {"U8", at::kByte},
                                   {"BOOL", at::kBool},
                                   {"F8_E4M3", at::kFloat8_e4m3fn},
                                   {"F8_E5M2", at::kFloat8_e5m2},
                                   {"F8_E8M0", at::kFloat8_e8m0fnu}};

}  // namespace

std::map<std::string, Tensor> read_safetensors(const fs::path& path) {
  const auto file = std::make_shared<MappedFile>(path);
  std::map<std::string, Tensor> tensors;
  for (const StoredTensor& stored : parse_safetensors(file->bytes(), path.string())) {
    const at::ScalarType dtype = std::ranges::find(kTypeNames, stored.type, &TypeName::name)->dtype;
    tensors[stored.name] = mapped_tensor(file, stored.offset, stored.shape, dtype);
  }
  return tensors;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, std::vector<TensorEntry> entries)
    : file_(path), entries_(std::move(entries)) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t offset = 0;
  for (const auto& [name, dtype, shape] : entries_) {
    const auto* type = std::ranges::find(kTypeNames, dtype, &TypeName::dtype);
    TORCH_CHECK(type != std::end(kTypeNames), "safetensors cannot hold ", name, " as ", dtype);
    const uint64_t end = offset + c10::multiply_integers(shape) * at::elementSize(dtype);
    header[name] = {{"dtype", type->name}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  const uint64_t length = text.size();
  file_.write({reinterpret_cast<const char*>(&length), sizeof length});
  file_.write(text);
}

void SafetensorsWriter::write(const Tensor& tensor) {
  const TensorEntry& entry = entries_.at(next_++);
  TORCH_CHECK(tensor.sizes() == entry.shape, entry.name, " was declared with shape ",
              at::IntArrayRef(entry.shape), " but has ", tensor.sizes());
  const Tensor host = tensor.detach().to(at::kCPU, entry.dtype).contiguous();
  file_.write(bytes_of(host));
}

void SafetensorsWriter::finish() {
  TORCH_CHECK(next_ == entries_.size(), "wrote ", next_, " of ", entries_.size(), " tensors");
  file_.sync();
}

std::vector<TensorEntry> entries_of(const std::map<std::string, Tensor>& tensors) {
  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    entries.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  std::ranges::stable_sort(entries, std::greater(),
                           [](const TensorEntry& entry) { return at::elementSize(entry.dtype); });
  return entries;
}

void write_safetensors(const fs::path& path, const std::map<std::string, Tensor>& tensors) {
  const std::vector<TensorEntry> entries = entries_of(tensors);
  SafetensorsWriter writer(path, entries);
  for (const TensorEntry& entry : entries) writer.write(tensors.at(entry.name));
  writer.finish();
}

}  // namespace switchyard::formats
