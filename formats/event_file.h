// TensorBoard's event files: Event messages in Protocol Buffers' encoding, framed as TFRecords.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace switchyard::formats {

using Scalars = std::vector<std::pair<std::string, float>>;

// What a file starts with. It tells a reader to forget what the run's earlier files said.
std::string event_file_header(double wall_time);
std::string scalar_event(double wall_time, int64_t step, const Scalars& scalars);

}  // namespace switchyard::formats
