#pragma once

#include <string>
#include <string_view>

namespace switchyard {

// Turns bytes that arrive in pieces into text that can be shown at once. However they are cut, the
// results add up to repair_utf8() of all that comes before the first `stop`.
class TextStream {
 public:
  explicit TextStream(std::string stop = {}) : stop_(std::move(stop)) {}

  // Holds back half a character, and what may be the start of `stop`.
  std::string add(std::string_view bytes);
  std::string finish();  // What is still held back.
  bool has_stopped() const { return has_stopped_; }

 private:
  std::string take(size_t size);

  std::string stop_;
  std::string held_;
  bool has_stopped_ = false;
};

}  // namespace switchyard
