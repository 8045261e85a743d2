#include "data/chat_template.h"

#include "base/error.h"
#include "base/hash.h"

namespace switchyard::data {

ChatTemplate::ChatTemplate(std::string_view jinja, const nlohmann::json&, const std::string&)
    : fingerprint_(hash_bytes(jinja)) {}

std::string declared_chat_template(const Json&) { reject("chat is not supported yet"); }

}  // namespace switchyard::data
