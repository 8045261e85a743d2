// Arrow's libraries are optional and slow to load. So the reader in data/parquet/ is a module of
// its own, which lies beside the program and is loaded when a Parquet file is met.
#pragma once

#include <string>
#include <vector>

#include "data/byte_stream.h"

namespace switchyard::data {

// The rows as JSON Lines, with those of `columns` that the file has.
std::unique_ptr<ByteStream> open_parquet(const fs::path& path,
                                         const std::vector<std::string>& columns);

// The module's entry point, which does the same. The caller owns the result.
extern "C" ByteStream* switchyard_open_parquet(const fs::path& path,
                                               const std::vector<std::string>& columns);

}  // namespace switchyard::data
