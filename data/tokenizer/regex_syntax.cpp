#include "data/tokenizer/regex_syntax.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/error.h"
#include "data/tokenizer/unicode.h"

namespace switchyard::data {
namespace {

constexpr int kMaxGroupDepth = 16;
// PCRE2's own \s also has U+180E. Within an intersection it would skip a plain space.
constexpr std::string_view kSpaces =
    R"(\t-\r\x{20}\x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
bool is_alphanumeric(char byte) { return is_ascii(byte) && std::isalnum(byte) != 0; }

class Parser {
 public:
  explicit Parser(std::string_view pattern) : rest_(pattern) {}

  ParsedPattern parse() {
    Part whole = alternatives(0);
    support(rest_.empty(), "an unmatched )");
    support(!whole.may_be_empty, "matching the empty text");
    parsed_.pcre2 = std::move(whole.text);
    return std::move(parsed_);
  }

 private:
  struct Part {
    std::string text;
    bool may_be_empty = true;
    ParsedPattern::Atoms first;
    ParsedPattern::Atoms last;
  };

  static void support(bool supported, std::string_view what) {
    require(supported, "{} is not supported", what);
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  std::string_view take_character() {
    support(!rest_.empty(), "an unfinished group, class or escape");
    const std::string_view character = first_character(rest_);
    rest_.remove_prefix(character.size());
    return character;
  }

  std::string_view take_until_brace() {
    const std::string_view inside = rest_.substr(0, rest_.find('}'));
    rest_.remove_prefix(inside.size());
    support(take("}"), "an unmatched {");
    return inside;
  }

  Part alternatives(int depth) {
    support(depth <= kMaxGroupDepth, fmt::format("nesting more than {} deep", kMaxGroupDepth));
    Part all = sequence(depth);
    while (take("|")) {
      const Part next = sequence(depth);
      all = {all.text + "|" + next.text, all.may_be_empty || next.may_be_empty,
             all.first | next.first, all.last | next.last};
    }
    return all;
  }

  Part sequence(int depth) {
    Part all;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      const Part next = repeated(single(depth));
      parsed_.successions.push_back({all.last, next.first});
      all.text += next.text;
      if (all.may_be_empty) all.first |= next.first;
      all.last = next.may_be_empty ? all.last | next.last : next.last;
      all.may_be_empty &= next.may_be_empty;
    }
    return all;
  }

  Part repeated(Part part) {
    if (rest_.empty() || std::string_view("?*+{").find(rest_[0]) == std::string::npos) return part;
    support(!part.may_be_empty, "repeating what may be empty");
    const char sign = take_character()[0];
    if (sign != '?') parsed_.successions.push_back({part.last, part.first});
    if (sign != '{') {
      part.may_be_empty = sign != '+';
      part.text += sign;
      if (rest_.starts_with('?') || rest_.starts_with('+')) part.text += take_character();
      return part;
    }
    const std::string bounds(take_until_brace());
    int least = 0;
    const bool is_count =
        std::from_chars(bounds.data(), bounds.data() + bounds.size(), least).ec == std::errc() &&
        bounds.find_first_not_of("0123456789,") == std::string::npos &&
        std::ranges::count(bounds, ',') <= 1;
    support(is_count, "{" + bounds + "}");
    part.may_be_empty = least == 0;
    part.text += "{" + bounds + "}";
    if (bounds.find(',') != std::string::npos && take("?")) part.text += '?';
    // To PCRE2, a + here would forbid backtracking.
    else if (least > 0 && take("+"))
      part.text = "(?:" + part.text + ")+";
    return part;
  }

  Part single(int depth) {
    if (take("(")) return group(depth);
    if (take("^")) {
      parsed_.looks_back = true;
      return {"^"};
    }
    if (take("$")) {  // It tells the end from any character, so it counts as looking at one.
      const Part any = atom(R"([\s\S])");
      return {"$", true, any.first, any.last};
    }
    if (take(".")) return atom(R"([^\n])");
    if (take("[")) return atom(character_class());
    if (take("\\S")) return atom(fmt::format("[^{}]", kSpaces));
    if (take("\\")) return atom("[" + escape() + "]");
    support(std::string_view("?*+{").find(rest_[0]) == std::string::npos,
            fmt::format("a {} that repeats nothing", rest_[0]));
    if (ignores_case_) {  // Oniguruma would let one character, such as ß, match both letters.
      std::string two(rest_.substr(0, 2));
      for (char& letter : two) letter |= 0x20;
      for (const char* pair : {"ss", "st", "ff", "fi", "fl"})
        support(two != pair, "(?i:" + two + ")");
    }
    return atom(literal());
  }

  Part group(int depth) {
    std::string opening = "?:";
    if (rest_.starts_with('?')) {
      constexpr std::string_view kOpenings[] = {"?:", "?i:", "?>", "?=", "?!", "?<=", "?<!"};
      const auto* known = std::ranges::find_if(kOpenings, [&](auto text) { return take(text); });
      if (known == std::end(kOpenings))
        support(false, fmt::format("(?{}", first_character(rest_.substr(1))));
      opening = *known;
    }
    const bool outer_ignores_case = ignores_case_;
    ignores_case_ |= opening == "?i:";
    Part inner = alternatives(depth + 1);
    ignores_case_ = outer_ignores_case;
    support(take(")"), "an unmatched (");
    parsed_.looks_back |= opening.starts_with("?<");
    inner.may_be_empty |= opening.ends_with('=') || opening.ends_with('!');
    inner.text = "(" + opening + inner.text + ")";
    return inner;
  }

  // A class, or the intersection of two as in [a-z&&[^x]].
  std::string character_class() {
    std::string first = simple_class();
    if (take("]")) return first;
    support(!ignores_case_ && !first.starts_with("[^") && take("&&["), "this use of && in a class");
    const std::string second = simple_class();
    support(take("]]"), "this use of && in a class");
    return "(?[" + first + "&" + second + "])";
  }

  // Stops before the ] or the && that ends it.
  std::string simple_class() {
    std::string text = take("^") ? "[^" : "[";
    support(!ignores_case_ || text == "[", "a negated class within (?i:)");
    support(!rest_.starts_with(']') && !rest_.starts_with("&&"),
            "a class that starts with ] or &&");
    while (!rest_.starts_with(']') && !rest_.starts_with("&&")) {
      support(!rest_.starts_with('['), "a class within a class");
      const bool is_set = rest_.starts_with("\\s");
      text += take("\\") ? escape() : take("-") ? "-" : literal();
      support(!is_set || !rest_.starts_with('-') || rest_.starts_with("-]"), "a range from \\s");
    }
    return text + "]";
  }

  std::string literal() {
    const std::string_view character = take_character();
    support(!ignores_case_ || is_ascii(character[0]), "a character beyond ASCII within (?i:)");
    return literal_pattern(character);
  }

  // What follows a backslash, as part of a class.
  std::string escape() {
    if (rest_.empty() || !is_alphanumeric(rest_[0])) return literal();
    const char letter = take_character()[0];
    const std::string written = {'\\', letter};
    if (std::string_view("fnrt").find(letter) != std::string::npos) return {'\\', letter};
    support(!ignores_case_, written + " within (?i:)");
    if (letter == 's') return std::string(kSpaces);
    if (letter == 'S') return R"(\P{White_Space})";
    if (letter == 'd' || letter == 'D') return letter == 'd' ? R"(\p{Nd})" : R"(\P{Nd})";
    if (letter == 'u') {
      std::string digits;
      for (int i = 0; i < 4; ++i) digits += take_character();
      support(std::ranges::all_of(digits, is_alphanumeric), written + digits);
      return "\\x{" + digits + "}";
    }
    support((letter == 'p' || letter == 'P' || letter == 'x') && take("{"), written);
    const std::string name(take_until_brace());
    support(std::ranges::all_of(name, is_alphanumeric), written + "{" + name + "}");
    // A script's bare name would mean its extensions too.
    return written + (letter != 'x' && name.size() > 2 ? "{sc:" : "{") + name + "}";
  }

  Part atom(const std::string& text) {
    support(parsed_.atoms.size() < ParsedPattern::kMaxAtoms,
            fmt::format("having more than {} characters and classes", ParsedPattern::kMaxAtoms));
    const auto own = ParsedPattern::Atoms().set(parsed_.atoms.size());
    parsed_.atoms.push_back(ignores_case_ ? "(?i:" + text + ")" : text);
    return {text, false, own, own};
  }

  std::string_view rest_;
  ParsedPattern parsed_;
  bool ignores_case_ = false;
};

}  // namespace

ParsedPattern parse_pattern(std::string_view pattern) {
  constexpr size_t kMaxBytes = 16 << 10;
  require(pattern.size() <= kMaxBytes, "it is longer than {} bytes", kMaxBytes);
  return Parser(pattern).parse();
}

std::string literal_pattern(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (is_ascii(byte) && !is_alphanumeric(byte)) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

}  // namespace switchyard::data
