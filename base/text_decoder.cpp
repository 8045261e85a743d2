#include "base/text_decoder.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace switchyard {

void TextDecoder::decode(std::string_view bytes, bool is_last, std::string& text) {
  if (encoding_ == Encoding::kUtf8) {
    text += bytes;
    return;
  }
  pending_ += bytes;
  if (encoding_ == Encoding::kUnknown) {
    if (pending_.size() < 3 && !is_last) return;
    read_mark();
  }
  if (encoding_ != Encoding::kUtf8) return decode_utf16(is_last, text);
  text += std::exchange(pending_, {});
}

void TextDecoder::read_mark() {
  constexpr std::pair<std::string_view, Encoding> kMarks[] = {{"\xFF\xFE", Encoding::kUtf16Little},
                                                              {"\xFE\xFF", Encoding::kUtf16Big},
                                                              {"\xEF\xBB\xBF", Encoding::kUtf8},
                                                              {"", Encoding::kUtf8}};
  const auto* found = std::ranges::find_if(
      kMarks, [&](const auto& mark) { return pending_.starts_with(mark.first); });
  pending_.erase(0, found->first.size());
  encoding_ = found->second;
}

void TextDecoder::decode_utf16(bool is_last, std::string& text) {
  const size_t high = encoding_ == Encoding::kUtf16Big ? 0 : 1;
  const auto unit = [&](size_t at) -> char32_t {
    return static_cast<uint8_t>(pending_[at + high]) << 8 |
           static_cast<uint8_t>(pending_[at + 1 - high]);
  };
  size_t at = 0;
  for (; at + (is_last ? 2 : 4) <= pending_.size(); at += 2) {  // A character may take four bytes.
    char32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 4 <= pending_.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10) + (unit(at) & 0x3FF);
    } else if (code >> 11 == 0x1B) {
      reject("{}:{}: invalid UTF-16", name_, line_);
    }
    line_ += code == '\n';
    append_utf8(text, code);
  }
  pending_.erase(0, at);
  require(!is_last || pending_.empty(), "{}:{}: the UTF-16 text ends in half a character", name_,
          line_);
}

void check_text(std::string_view text, const std::string& name, int64_t first_line) {
  const size_t at = std::min(find_invalid_utf8(text), text.find('\0'));
  if (at == std::string::npos) return;
  const int64_t line = first_line + std::ranges::count(text.substr(0, at), '\n');
  require(text[at] != '\0',
          "{}:{}: a NUL byte, so this is not text, or is UTF-16 without a byte-order mark", name,
          line);
  reject("{}:{}: byte 0x{:02X} is not UTF-8; save the file as UTF-8", name, line,
         static_cast<uint8_t>(text[at]));
}

}  // namespace switchyard
