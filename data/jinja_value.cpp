#include "data/jinja_value.h"

#include <utf8proc.h>

#include <algorithm>

#include "base/error.h"
#include "data/unicode.h"

namespace switchyard::data::jinja {
namespace {

constexpr int kMaxValueDepth = 64;

std::optional<double> number_of(const Value& value) {
  if (value.real()) return *value.real();
  if (value.integer() || value.boolean()) return static_cast<double>(value.as_integer());
  return std::nullopt;
}

// Writes JSON as json.dumps() does, or without a style, Python as repr() does.
class Writer {
 public:
  Writer(const JsonStyle* style, Budget& budget) : style_(style), budget_(budget) {}

  std::string take(const Value& value) && {
    write(value, 0);
    return std::move(out_);
  }

 private:
  void put(std::string_view text) {
    budget_.spend_on_text(text.size());
    out_ += text;
  }

  void write(const Value& value, int depth) {
    if (value.is_none()) return put(style_ ? "null" : "None");
    if (value.boolean() && style_) return put(*value.boolean() ? "true" : "false");
    if (value.boolean()) return put(*value.boolean() ? "True" : "False");
    if (value.integer()) return put(std::to_string(*value.integer()));
    if (value.real()) {
      const std::string digits = fmt::format("{}", *value.real());
      return put(digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits);
    }
    if (value.string()) return write_string(*value.string());
    if (value.list())
      return write_all("[]", *value.list(), depth,
                       [&](const Value& item) { write(item, depth + 1); });
    if (!value.dict()) reject("cannot write out {}", value.describe());
    write_all("{}", *value.dict(), depth, [&](const auto& entry) {
      write_string(entry.first);
      put(style_ ? style_->colon : ": ");
      write(entry.second, depth + 1);
    });
  }

  template <typename Items, typename Write>
  void write_all(std::string_view brackets, const Items& items, int depth, Write write_one) {
    const auto new_line = [&](int indents) {
      if (!style_ || !style_->indent) return;
      put("\n");
      for (int i = 0; i < indents; ++i) put(*style_->indent);
    };
    put(brackets.substr(0, 1));
    for (const auto& item : items) {
      if (&item != items.data()) put(style_ ? style_->comma : ", ");
      new_line(depth + 1);
      write_one(item);
    }
    if (!items.empty()) new_line(depth);
    put(brackets.substr(1));
  }

  void write_string(std::string_view text) {
    const auto has = [&](char sign) { return text.find(sign) != std::string::npos; };
    const char quote = style_ || (has('\'') && !has('"')) ? '"' : '\'';
    const std::string_view controls = style_ ? "\n\r\t\b\f" : "\n\r\t";
    budget_.spend_on_text(4 * text.size());
    out_ += quote;
    for (; !text.empty(); text.remove_prefix(first_character(text).size())) {
      const auto code = static_cast<int32_t>(code_point(text));
      if (text[0] == quote || text[0] == '\\') {
        out_ += {'\\', text[0]};
      } else if (const size_t at = controls.find(text[0]); at != std::string::npos) {
        out_ += {'\\', "nrtbf"[at]};
      } else if (style_ ? code >= 0x20 : is_printable(code)) {
        out_ += first_character(text);
      } else if (code < 0x100 && !style_) {
        out_ += fmt::format("\\x{:02x}", code);
      } else {
        out_ += code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
      }
    }
    out_ += quote;
  }

  static bool is_printable(int32_t code) {
    const char category = utf8proc_category_string(code)[0];
    return code == ' ' || (category != 'C' && category != 'Z');
  }

  const JsonStyle* style_;
  Budget& budget_;
  std::string out_;
};

}  // namespace

void Budget::spend(size_t steps) {
  if (steps > steps_) reject("it takes too many steps, or makes too much text");
  steps_ -= steps;
}

Value::Value(List items) {
  for (const Value& item : items) hold(item);
  held_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict entries) {
  for (const auto& [key, item] : entries) hold(item);
  held_ = std::make_shared<const Dict>(std::move(entries));
}

Value Value::new_namespace() {
  Value value;
  value.held_ = std::make_shared<Dict>();
  return value;
}

void Value::hold(const Value& item) {
  require(!item.attributes(), "a namespace within another value is not supported");
  depth_ = std::max(depth_, item.depth_ + 1);
  require(depth_ <= kMaxValueDepth, "a value is nested more than {} deep", kMaxValueDepth);
}

bool Value::is_true() const {
  if (const auto number = number_of(*this)) return *number != 0;
  if (string()) return !string()->empty();
  if (list()) return !list()->empty();
  if (dict()) return !dict()->empty();
  return is_defined() && !is_none();
}

const Node* Value::macro() const {
  const auto* node = std::get_if<const Node*>(&held_);
  return node ? *node : nullptr;
}

const std::string& Value::as_string() const {
  if (!string()) reject("expected a string, not {}", describe());
  return *string();
}

int64_t Value::as_integer() const {
  if (!integer() && !boolean()) reject("expected an integer, not {}", describe());
  return integer() ? *integer() : *boolean();
}

void Value::set_attribute(const std::string& name, Value value) const {
  if (!attributes()) reject("cannot set .{} of {}", name, describe());
  Value().hold(value);
  assign(*shared<Dict>(), name, std::move(value));
}

std::string Value::describe() const {
  constexpr const char* kTypes[] = {"none",   "a boolean", "an integer",  "a float", "a string",
                                    "a list", "a mapping", "a namespace", "a macro"};
  if (is_defined()) return kTypes[held_.index() - 1];
  const std::string_view name = std::get<Undefined>(held_).name;
  return name.empty() ? "an undefined value" : fmt::format("the undefined name {}", name);
}

const Value* find(const Dict& entries, std::string_view key) {
  const auto found = std::ranges::find(entries, key, &Dict::value_type::first);
  return found == entries.end() ? nullptr : &found->second;
}

void assign(Dict& entries, const std::string& key, Value value) {
  const auto found = std::ranges::find(entries, key, &Dict::value_type::first);
  (found == entries.end() ? entries.emplace_back(key, Value()) : *found).second = std::move(value);
}

bool equal(const Value& a, const Value& b, Budget& budget) {
  budget.spend(1);
  if (number_of(a))
    return a.integer() && b.integer() ? *a.integer() == *b.integer() : number_of(a) == number_of(b);
  if (a.string() && b.string()) {
    budget.spend_on_text(a.string()->size() == b.string()->size() ? a.string()->size() : 0);
    return *a.string() == *b.string();
  }
  if (a.list() && b.list()) {
    return std::ranges::equal(*a.list(), *b.list(),
                              [&](const Value& x, const Value& y) { return equal(x, y, budget); });
  }
  if (a.dict() && b.dict()) {
    return a.dict()->size() == b.dict()->size() &&
           std::ranges::all_of(*a.dict(), [&](const auto& entry) {
             budget.spend(b.dict()->size() / 8);
             const Value* other = find(*b.dict(), entry.first);
             return other && equal(entry.second, *other, budget);
           });
  }
  return (a.is_none() && b.is_none()) || (!a.is_defined() && !b.is_defined());
}

List items_of(const Value& value, Budget& budget) {
  List items;
  if (value.list()) {
    budget.spend(value.list()->size());
    items = *value.list();
  } else if (value.dict()) {
    for (const auto& [key, item] : *value.dict()) {
      budget.spend_on_text(key.size());
      items.emplace_back(key);
    }
  } else if (value.string()) {
    budget.spend(4 * value.string()->size());
    for (std::string_view text = *value.string(); !text.empty();
         text.remove_prefix(first_character(text).size()))
      items.emplace_back(first_character(text));
  } else if (value.is_defined()) {
    reject("cannot loop over {}", value.describe());
  }
  return items;
}

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  return Writer(&style, budget).take(value);
}

std::string to_text(const Value& value, Budget& budget) {
  if (!value.string()) return value.is_defined() ? Writer(nullptr, budget).take(value) : "";
  budget.spend_on_text(value.string()->size());
  return *value.string();
}

std::string_view strip(std::string_view text, bool left, bool right,
                       const std::string* characters) {
  const auto goes = [&](std::string_view character) {
    if (character.empty()) return false;
    if (characters) return characters->find(character) != std::string::npos;
    const char32_t code = code_point(character);
    return is_white_space(code) || (code >= 0x1C && code <= 0x1F);
  };
  while (left && goes(first_character(text))) text.remove_prefix(first_character(text).size());
  while (right && goes(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

}  // namespace switchyard::data::jinja
