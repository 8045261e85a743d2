#include "tests/cuda/stand_in/cubin.h"

#include <elf.h>

#include <cstring>

#include "tests/cuda/stand_in/calls.h"

namespace switchyard::stand_in {
namespace {

// The section .nv.info.KERNEL is a list of these. Only one format has a payload, of `size` bytes.
struct AttributeHeader {
  uint8_t format;
  uint8_t attribute;
  uint16_t size;
};
constexpr uint8_t kFormatWithPayload = 4;
constexpr uint8_t kLaunchBounds = 0x05;
constexpr uint8_t kParameter = 0x17;

struct ParameterInfo {
  uint32_t index;
  uint16_t ordinal;
  uint16_t offset;
  uint32_t flags;  // The size is in the top 14 bits.
};

template <typename T>
T read_at(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

void read_attributes(std::span<const char> section, Kernel& kernel) {
  while (!section.empty()) {
    const auto header = read_at<AttributeHeader>(section.data());
    section = section.subspan(sizeof header);
    if (header.format != kFormatWithPayload) continue;
    if (header.attribute == kLaunchBounds) {
      const auto [x, y, z] = read_at<std::array<int32_t, 3>>(section.data());
      kernel.max_threads = x * y * z;
    } else if (header.attribute == kParameter) {
      const auto parameter = read_at<ParameterInfo>(section.data());
      kernel.parameter_sizes[parameter.ordinal] = parameter.flags >> 18;
    }
    section = section.subspan(header.size);
  }
}

}  // namespace

std::vector<Kernel> kernels_in_cubin(const void* image) {
  const auto* file = static_cast<const char*>(image);
  demand(std::strncmp(file, ELFMAG, SELFMAG) == 0, "the image is not a cubin");
  const auto header = read_at<Elf64_Ehdr>(file);
  const unsigned architecture = header.e_flags >> 8 & 0xFF;
  demand(header.e_machine == EM_CUDA && architecture == 90, "the cubin is for sm_{}, not sm_90",
         architecture);
  const auto section_header = [&](size_t index) {
    return read_at<Elf64_Shdr>(file + header.e_shoff + index * header.e_shentsize);
  };
  const char* names = file + section_header(header.e_shstrndx).sh_offset;

  constexpr std::string_view kPrefix = ".nv.info.";
  std::vector<Kernel> kernels;
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr section = section_header(index);
    const std::string_view name = names + section.sh_name;
    if (!name.starts_with(kPrefix)) continue;
    kernels.push_back({.name = std::string(name.substr(kPrefix.size()))});
    read_attributes({file + section.sh_offset, section.sh_size}, kernels.back());
  }
  return kernels;
}

}  // namespace switchyard::stand_in
