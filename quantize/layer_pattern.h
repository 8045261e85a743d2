// The patterns of ignore_layers and layer_config, which mean what they do in auto-round.
#pragma once

#include <string>

namespace switchyard::quantize {

// Whether `pattern` is found in a tensor's name, with or without its ending ".weight". A pattern is
// a regular expression in which a dot stands for itself, except in ".*". In one that has no other
// such syntax, * stands for any text. [!0] is [^0]. Rejects an invalid pattern.
bool names_layer(const std::string& pattern, const std::string& tensor_name);

}  // namespace switchyard::quantize
