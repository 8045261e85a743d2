#include "base/text_stream.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/text.h"

namespace switchyard {
namespace {

// The leading ones of a byte are 1 within a character, and at its start count its bytes.
size_t size_of_whole_characters(std::string_view text) {
  for (size_t back = 1; back <= std::min<size_t>(text.size(), 3); ++back) {
    const size_t ones = std::countl_one(static_cast<uint8_t>(text[text.size() - back]));
    if (ones != 1) return ones > back ? text.size() - back : text.size();
  }
  return text.size();
}

}  // namespace

std::string TextStream::add(std::string_view bytes) {
  if (has_stopped_) return {};
  held_ += bytes;
  if (const size_t at = held_.find(stop_); !stop_.empty() && at != std::string::npos) {
    has_stopped_ = true;
    held_.resize(at);
    return finish();
  }
  const std::string_view held = held_;
  size_t sure = 0;
  while (!stop_.starts_with(held.substr(sure))) ++sure;
  return take(size_of_whole_characters(held.substr(0, sure)));
}

std::string TextStream::finish() { return take(held_.size()); }

std::string TextStream::take(size_t size) {
  std::string text = repair_utf8(std::string_view(held_).substr(0, size));
  held_.erase(0, size);
  return text;
}

}  // namespace switchyard
