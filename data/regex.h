#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace switchyard::data {

// A Unicode pattern. std::regex has no \p{L}, and overflows the stack on long runs.
class Regex {
 public:
  Regex(const std::string& pattern, const std::string& source);

  // Cuts valid UTF-8 at both ends of every match, and visits each piece that is not empty.
  void split(std::string_view text, const std::function<void(std::string_view)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace switchyard::data
