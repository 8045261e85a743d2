#include "formats/npy.h"

#include "formats/mapped_tensor.h"
#include "formats/npy_layout.h"

namespace switchyard::formats {
namespace {

constexpr at::ScalarType kNpyTypes[] = {at::kByte, at::kChar,   at::kShort, at::kUInt16,
                                        at::kInt,  at::kUInt32, at::kLong,  at::kUInt64};

}  // namespace

at::Tensor read_npy(const fs::path& path) {
  const auto file = std::make_shared<MappedFile>(path);
  const NpyLayout layout = parse_npy(file->bytes(), path.string());
  const at::ScalarType dtype = *std::ranges::find_if(kNpyTypes, [&](at::ScalarType type) {
    return std::cmp_equal(at::elementSize(type), layout.width) &&
           at::isSignedType(type) == layout.is_signed;
  });
  return mapped_tensor(file, layout.offset, {layout.count}, dtype);
}

void write_npy(const fs::path& path, const at::Tensor& values) {
  TORCH_CHECK(std::ranges::count(kNpyTypes, values.scalar_type()) > 0 && values.dim() == 1,
              "write_npy takes 1-D integers, not ", values.dtype(), values.sizes());
  std::string bytes = npy_header({values.element_size(), values.is_signed(), values.numel()});
  bytes += bytes_of(values.cpu().contiguous());
  write_file(path, bytes);
}

}  // namespace switchyard::formats
