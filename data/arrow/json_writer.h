// Arrow's values as JSON, spelt as they were before they went into a table, where that is known.
#pragma once

#include <arrow/type_fwd.h>

#include <string>
#include <string_view>

namespace switchyard::data {

// Each appends to `json`. Bytes that are not UTF-8 pass through, for the reader to refuse.
void write_string(std::string_view text, std::string& json);
void write_value(const arrow::Array& array, int64_t i, std::string& json);
// Starts an entry of the object that `json` has open.
void write_key(std::string_view key, std::string& json);

}  // namespace switchyard::data
