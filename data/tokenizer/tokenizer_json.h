#pragma once

#include "data/tokenizer/tokenizer_pipeline.h"

namespace switchyard::data {

// ByteLevel spells each byte as a visible character: itself where that is one, else U+0100 on.
std::array<std::string, 256> byte_spellings();

// Rejects what is damaged, too large or not supported, naming `source` and the part at fault.
std::shared_ptr<const Pipeline> read_pipeline(std::string_view text, const std::string& source);

}  // namespace switchyard::data
