#include "data/jinja_builtins.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <ctime>

#include "base/error.h"
#include "base/text.h"
#include "data/unicode.h"

namespace switchyard::data::jinja {
namespace {

struct Call {
  const Value& subject;
  const Arguments& given;
  List bound;
  Budget& budget;
  const std::tm* now;  // For functions only.

  const Value& operator[](size_t index) const { return bound[index]; }
  bool has(size_t index) const { return bound[index].is_defined() && !bound[index].is_none(); }
  std::string text() const { return to_text(subject, budget); }
  List items() const { return items_of(subject, budget); }
};

struct Builtin {
  std::string_view name;
  std::vector<std::string_view> parameters;  // "*" for one that reads `given` itself.
  Value (*run)(const Call&);
};

Value run(std::span<const Builtin> table, std::string_view kind, std::string_view name,
          const Value& subject, const Arguments& given, Budget& budget,
          const std::tm* now = nullptr) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  if (found == table.end()) reject("the {} {} is not supported", kind, name);
  const bool takes_any = !found->parameters.empty() && found->parameters[0] == "*";
  return found->run(
      {subject, given, takes_any ? List() : given.bind(found->parameters, name), budget, now});
}

// Searching takes the product of the two lengths at worst.
void spend_on_search(std::string_view text, std::string_view sought, Budget& budget) {
  budget.spend_on_text(text.size() * (1 + sought.size() / 64));
}

Value stripped(const Call& call, bool left, bool right) {
  const std::string* characters = call.has(0) ? &call[0].as_string() : nullptr;
  const std::string text = call.text();
  if (characters) spend_on_search(text, *characters, call.budget);
  return strip(text, left, right, characters);
}

// Beyond ASCII, Python's case rules depend on context.
Value with_case(const Call& call, bool first_upper, bool rest_upper) {
  std::string text = call.text();
  for (char& letter : text) {
    require(static_cast<uint8_t>(letter) < 0x80, "changing case beyond ASCII is not supported");
    const bool upper = &letter == text.data() ? first_upper : rest_upper;
    letter = static_cast<char>(upper ? std::toupper(letter) : std::tolower(letter));
  }
  return text;
}

std::vector<std::string_view> split_at(std::string_view text, std::string_view separator,
                                       int64_t most, Budget& budget) {
  require(!separator.empty(), "an empty separator is not supported");
  spend_on_search(text, separator, budget);
  std::vector<std::string_view> parts;
  for (size_t at = text.find(separator); at != std::string::npos && std::ssize(parts) != most;
       at = text.find(separator)) {
    budget.spend(4);
    parts.push_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  parts.push_back(text);
  return parts;
}

Value split(const Call& call) {
  require(call.has(0), "split() without a separator is not supported");
  const auto parts = split_at(call.subject.as_string(), call[0].as_string(),
                              call.has(1) ? call[1].as_integer() : -1, call.budget);
  return List(parts.begin(), parts.end());
}

Value replace(const Call& call) {
  const std::string text = call.text();
  const auto parts =
      split_at(text, call[0].as_string(), call.has(2) ? call[2].as_integer() : -1, call.budget);
  call.budget.spend_on_text((parts.size() - 1) * call[1].as_string().size());
  return fmt::to_string(fmt::join(parts, call[1].as_string()));
}

Value join(const List& items, std::string_view separator, Budget& budget) {
  std::string text;
  for (const Value& item : items) {
    budget.spend_on_text(separator.size());
    text.append(&item == items.data() ? "" : separator).append(to_text(item, budget));
  }
  return text;
}

Value has_affix(const Call& call, bool at_start) {
  const std::string_view text = call.subject.as_string();
  const List affixes = call[0].list() ? items_of(call[0], call.budget) : List{call[0]};
  return std::ranges::any_of(affixes, [&](const Value& affix) {
    call.budget.spend_on_text(affix.as_string().size());
    return at_start ? text.starts_with(affix.as_string()) : text.ends_with(affix.as_string());
  });
}

const Dict& entries_of(const Call& call) {
  if (!call.subject.dict()) reject("expected a mapping, not {}", call.subject.describe());
  call.budget.spend(call.subject.dict()->size());
  return *call.subject.dict();
}

Value pairs(const Call& call) {
  List all;
  for (const auto& [key, value] : entries_of(call)) {
    call.budget.spend_on_text(key.size() + 128);
    all.emplace_back(List{key, value});
  }
  return all;
}

Value values(const Call& call) {
  List all;
  for (const auto& [key, value] : entries_of(call)) all.push_back(value);
  return all;
}

Value get(const Call& call) {
  const Value* found = find(entries_of(call), call[0].as_string());
  return found ? *found : call[1].is_defined() ? call[1] : nullptr;
}

Value length(const Call& call) {
  if (call.subject.list()) return std::ssize(*call.subject.list());
  if (!call.subject.string()) return static_cast<int64_t>(call.items().size());
  const std::string text = call.text();
  return std::ssize(text) - std::ranges::count_if(text, is_continuation);
}

Value tojson(const Call& call) {
  require(!call[0].is_true() && !call[3].is_true(),
          "tojson with ensure_ascii or sort_keys is not supported");
  JsonStyle style;
  if (call.has(1)) {
    style.indent = apply_operator("*", " ", call[1], call.budget).as_string();
    style.comma = ",";
  }
  if (call.has(2)) {
    style.comma = item_of(call[2], int64_t{0}, call.budget).as_string();
    style.colon = item_of(call[2], int64_t{1}, call.budget).as_string();
  }
  return to_json(call.subject, style, call.budget);
}

Value attribute_of(Value item, const Value& path, Budget& budget) {
  for (const std::string_view key : split_at(path.as_string(), ".", -1, budget))
    item = item_of(item, key, budget);
  return item;
}

Value select(const Call& call, bool by_attribute, bool wanted) {
  const List& given = call.given.positional;
  require(given.size() >= by_attribute, "selectattr and rejectattr need an attribute");
  const auto test = given.begin() + by_attribute;
  const Arguments rest{{test + (test != given.end()), given.end()}, call.given.keywords};
  List kept = call.subject.is_true() ? call.items() : List();
  std::erase_if(kept, [&](const Value& item) {
    const Value tested = by_attribute ? attribute_of(item, given[0], call.budget) : item;
    return wanted != (test == given.end()
                          ? tested.is_true()
                          : apply_test(test->as_string(), tested, rest, call.budget));
  });
  return kept;
}

Value map(const Call& call) {
  require(call.has(0) != call.has(1) && !(call.has(0) && call[0].as_string() == "map"),
          "map needs a filter or an attribute");
  List items = call.subject.is_true() ? call.items() : List();
  for (Value& item : items) {
    item = call.has(0) ? apply_filter(call[0].as_string(), item, {}, call.budget)
                       : attribute_of(item, call[1], call.budget);
  }
  return items;
}

Value or_default(const Call& call) {
  if (call[1].is_true() ? call.subject.is_true() : call.subject.is_defined()) return call.subject;
  return call[0].is_defined() ? call[0] : "";
}

Value range(const Call& call) {
  const int64_t stop = call[call.has(1) ? 1 : 0].as_integer();
  const int64_t step = call.has(2) ? call[2].as_integer() : 1;
  List numbers;
  for (int64_t i = call.has(1) ? call[0].as_integer() : 0; step < 0 ? i > stop : i < stop;) {
    call.budget.spend(4);
    numbers.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return numbers;
}

Value new_namespace(const Call& call) {
  require(call.given.positional.empty(), "namespace() takes only named values");
  Value made = Value::new_namespace();
  for (const auto& [name, value] : call.given.keywords) made.set_attribute(name, value);
  return made;
}

Value strftime_now(const Call& call) {
  std::array<char, 256> text{};
  call.budget.spend_on_text(text.size() + call[0].as_string().size());
  return repair_utf8({text.data(), std::strftime(text.data(), text.size(),
                                                 call[0].as_string().c_str(), call.now)});
}

Value raise_exception(const Call& call) {
  reject("the template objects: {}", to_text(call[0], call.budget));
}

Value is_collection(const Call& call) {
  const Value& subject = call.subject;
  return subject.string() || subject.list() || subject.dict() || !subject.is_defined();
}

Value is_equal(const Call& call) { return equal(call.subject, call[0], call.budget); }

using C = const Call&;

const Builtin kFilters[] = {
    {"capitalize", {}, [](C c) { return with_case(c, true, false); }},
    {"count", {}, length},
    {"d", {"default_value", "boolean"}, or_default},
    {"default", {"default_value", "boolean"}, or_default},
    {"first", {}, [](C c) { return item_of(c.items(), int64_t{0}, c.budget); }},
    {"items", {}, [](C c) { return c.subject.is_defined() ? pairs(c) : List(); }},
    {"join", {"d"}, [](C c) { return join(c.items(), to_text(c[0], c.budget), c.budget); }},
    {"last", {}, [](C c) { return item_of(c.items(), int64_t{-1}, c.budget); }},
    {"length", {}, length},
    {"list", {}, [](C c) -> Value { return c.items(); }},
    {"lower", {}, [](C c) { return with_case(c, false, false); }},
    {"map", {"filter", "attribute"}, map},
    {"reject", {"*"}, [](C c) { return select(c, false, false); }},
    {"rejectattr", {"*"}, [](C c) { return select(c, true, false); }},
    {"replace", {"old", "new", "count"}, replace},
    {"reverse",
     {},
     [](C c) { return slice_of(c.subject, nullptr, nullptr, int64_t{-1}, c.budget); }},
    {"safe", {}, [](C c) -> Value { return c.text(); }},
    {"select", {"*"}, [](C c) { return select(c, false, true); }},
    {"selectattr", {"*"}, [](C c) { return select(c, true, true); }},
    {"string", {}, [](C c) -> Value { return c.text(); }},
    {"tojson", {"ensure_ascii", "indent", "separators", "sort_keys"}, tojson},
    {"trim", {"chars"}, [](C c) { return stripped(c, true, true); }},
    {"upper", {}, [](C c) { return with_case(c, true, true); }},
};

const Builtin kTests[] = {
    {"==", {"other"}, is_equal},
    {"boolean", {}, [](C c) -> Value { return c.subject.boolean() != nullptr; }},
    {"defined", {}, [](C c) -> Value { return c.subject.is_defined(); }},
    {"eq", {"other"}, is_equal},
    {"equalto", {"other"}, is_equal},
    {"even", {}, [](C c) -> Value { return c.subject.as_integer() % 2 == 0; }},
    {"false", {}, [](C c) -> Value { return c.subject.boolean() && !c.subject.is_true(); }},
    {"float", {}, [](C c) -> Value { return c.subject.real() != nullptr; }},
    {"in", {"seq"}, [](C c) { return apply_operator("in", c.subject, c[0], c.budget); }},
    {"integer", {}, [](C c) -> Value { return c.subject.integer() != nullptr; }},
    {"iterable", {}, is_collection},
    {"mapping", {}, [](C c) -> Value { return c.subject.dict() != nullptr; }},
    {"ne", {"other"}, [](C c) -> Value { return !is_equal(c).is_true(); }},
    {"none", {}, [](C c) -> Value { return c.subject.is_none(); }},
    {"number",
     {},
     [](C c) -> Value { return c.subject.integer() || c.subject.real() || c.subject.boolean(); }},
    {"odd", {}, [](C c) -> Value { return c.subject.as_integer() % 2 != 0; }},
    {"sequence", {}, is_collection},
    {"string", {}, [](C c) -> Value { return c.subject.string() != nullptr; }},
    {"true", {}, [](C c) -> Value { return c.subject.boolean() && c.subject.is_true(); }},
    {"undefined", {}, [](C c) -> Value { return !c.subject.is_defined(); }},
};

const Builtin kStringMethods[] = {
    {"capitalize", {}, [](C c) { return with_case(c, true, false); }},
    {"endswith", {"suffix"}, [](C c) { return has_affix(c, false); }},
    {"join", {"items"}, [](C c) { return join(items_of(c[0], c.budget), c.text(), c.budget); }},
    {"lower", {}, [](C c) { return with_case(c, false, false); }},
    {"lstrip", {"chars"}, [](C c) { return stripped(c, true, false); }},
    {"replace", {"old", "new", "count"}, replace},
    {"rstrip", {"chars"}, [](C c) { return stripped(c, false, true); }},
    {"split", {"sep", "maxsplit"}, split},
    {"startswith", {"prefix"}, [](C c) { return has_affix(c, true); }},
    {"strip", {"chars"}, [](C c) { return stripped(c, true, true); }},
    {"upper", {}, [](C c) { return with_case(c, true, true); }},
};

const Builtin kDictMethods[] = {
    {"get", {"key", "default"}, get},
    {"items", {}, pairs},
    {"keys", {}, [](C c) -> Value { return c.items(); }},
    {"values", {}, values},
};

const Builtin kFunctions[] = {
    {"namespace", {"*"}, new_namespace},
    {"raise_exception", {"message"}, raise_exception},
    {"range", {"start", "stop", "step"}, range},
    {"strftime_now", {"format"}, strftime_now},
};

bool contains(const Value& whole, const Value& part, Budget& budget) {
  if (whole.string()) {
    spend_on_search(*whole.string(), part.as_string(), budget);
    return whole.string()->find(part.as_string()) != std::string::npos;
  }
  return std::ranges::any_of(items_of(whole, budget),
                             [&](const Value& item) { return equal(item, part, budget); });
}

Value on_integers(std::string_view sign, int64_t a, int64_t b) {
  if (sign[0] == '<') return a < b || (a == b && sign == "<=");
  if (sign[0] == '>') return a > b || (a == b && sign == ">=");
  int64_t result = 0;
  if (sign == "+" || sign == "-" || sign == "*") {
    const bool overflows = sign == "+"   ? __builtin_add_overflow(a, b, &result)
                           : sign == "-" ? __builtin_sub_overflow(a, b, &result)
                                         : __builtin_mul_overflow(a, b, &result);
    require(!overflows, "an integer is too large");
    return result;
  }
  require(b != 0 && a != INT64_MIN, "cannot divide {} by {}", a, b);
  if (sign == "/") return static_cast<double>(a) / static_cast<double>(b);
  const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);  // Python rounds down.
  return sign == "%" ? a % b + (rounds_up ? b : 0) : a / b - rounds_up;
}

}  // namespace

List Arguments::bind(std::span<const std::string_view> parameters, std::string_view callee) const {
  require(positional.size() <= parameters.size(), "{} with {} arguments is not supported", callee,
          positional.size());
  List bound = positional;
  bound.resize(parameters.size());
  for (const auto& [name, value] : keywords) {
    const auto parameter = std::ranges::find(parameters, name);
    require(parameter != parameters.end(), "{} with {}= is not supported", callee, name);
    bound[parameter - parameters.begin()] = value;
  }
  return bound;
}

Value item_of(const Value& subject, const Value& key, Budget& budget) {
  if (!subject.is_defined()) reject("cannot look into {}", subject.describe());
  if (const Dict* entries = subject.dict() ? subject.dict() : subject.attributes()) {
    budget.spend(entries->size() / 8);
    const Value* found = key.string() ? find(*entries, *key.string()) : nullptr;
    return found ? *found : Value();
  }
  if (!key.integer() || !(subject.list() || subject.string())) return {};
  if (subject.string()) return item_of(items_of(subject, budget), key, budget);
  const int64_t size = std::ssize(*subject.list());
  const int64_t index = *key.integer() + (*key.integer() < 0 ? size : 0);
  return index >= 0 && index < size ? (*subject.list())[index] : Value();
}

Value slice_of(const Value& subject, const Value& start, const Value& stop, const Value& step,
               Budget& budget) {
  if (!subject.list() && !subject.string()) reject("cannot slice {}", subject.describe());
  const List items = items_of(subject, budget);
  const int64_t size = std::ssize(items);
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  require(stride != 0, "a slice's step is 0");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto place = [&](const Value& bound, bool is_low) {
    if (bound.is_none()) return is_low ? lowest : lowest + size;
    return std::clamp(bound.as_integer() + (bound.as_integer() < 0 ? size : 0), lowest,
                      lowest + size);
  };
  const int64_t end = place(stop, stride < 0);
  List kept;
  for (int64_t i = place(start, stride > 0); stride > 0 ? i < end : i > end; i += stride)
    kept.push_back(items[i]);
  return subject.string() ? join(kept, "", budget) : kept;
}

Value apply_operator(std::string_view sign, const Value& left, const Value& right, Budget& budget) {
  if (sign == "==" || sign == "!=") return equal(left, right, budget) == (sign == "==");
  if (sign == "in") return contains(right, left, budget);
  if (sign == "~" || (sign == "+" && left.string() && right.string()))
    return to_text(left, budget) + to_text(right, budget);
  if (sign == "+" && left.list() && right.list()) {
    List both = items_of(left, budget);
    std::ranges::move(items_of(right, budget), std::back_inserter(both));
    return both;
  }
  if (sign == "*" && left.string()) {
    std::string text;
    for (int64_t i = 0; i < right.as_integer(); ++i) text += to_text(left, budget);
    return text;
  }
  if (!(left.integer() || left.boolean()) || !(right.integer() || right.boolean()))
    reject("cannot apply {} to {} and {}", sign, left.describe(), right.describe());
  return on_integers(sign, left.as_integer(), right.as_integer());
}

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments,
                   Budget& budget) {
  return run(kFilters, "filter", name, subject, arguments, budget);
}

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments,
                Budget& budget) {
  return run(kTests, "test", name, subject, arguments, budget).is_true();
}

Value call_method(std::string_view name, const Value& subject, const Arguments& arguments,
                  Budget& budget) {
  if (subject.string()) return run(kStringMethods, "method", name, subject, arguments, budget);
  if (!subject.dict()) reject("cannot call .{}() of {}", name, subject.describe());
  return run(kDictMethods, "method", name, subject, arguments, budget);
}

Value call_function(std::string_view name, const Arguments& arguments, const std::tm& now,
                    Budget& budget) {
  return run(kFunctions, "function", name, {}, arguments, budget, &now);
}

bool is_function(std::string_view name) {
  return std::ranges::count(kFunctions, name, &Builtin::name) > 0;
}

}  // namespace switchyard::data::jinja
