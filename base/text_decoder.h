// Text files that are read piece by piece.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace switchyard {

// Drops a byte-order mark, and converts UTF-16 that has one. All else passes unchecked.
class TextDecoder {
 public:
  explicit TextDecoder(std::string name) : name_(std::move(name)) {}  // For errors.

  // Appends to `text`. The file's pieces may end anywhere.
  void decode(std::string_view bytes, bool is_last, std::string& text);

 private:
  enum class Encoding : uint8_t { kUnknown, kUtf8, kUtf16Little, kUtf16Big };

  void read_mark();
  void decode_utf16(bool is_last, std::string& text);

  std::string name_;
  Encoding encoding_ = Encoding::kUnknown;
  std::string pending_;
  int64_t line_ = 1;
};

// Rejects NUL and what is not UTF-8, with its line. `text` starts on `first_line` of the file.
void check_text(std::string_view text, const std::string& name, int64_t first_line = 1);

}  // namespace switchyard
