// The read-only mappings behind every MappedFile.
#pragma once

#include <string_view>

namespace switchyard {

std::string_view map_file(int descriptor, size_t size);  // Empty if it fails, with errno set.
void unmap_file(std::string_view bytes);

// What has been read of them stops counting as this process's memory. It can be read again.
void release_mapped_pages();

}  // namespace switchyard
