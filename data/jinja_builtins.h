// Jinja's operators, filters, tests and functions, and Python's methods. One that is not here is
// rejected by name when a template reaches it.
#pragma once

#include <ctime>
#include <span>

#include "data/jinja_value.h"

namespace switchyard::data::jinja {

struct Arguments {
  List positional;
  Dict keywords;

  // One value for each parameter, undefined where none was given. Rejects any other argument.
  List bind(std::span<const std::string_view> parameters, std::string_view callee) const;
};

Value item_of(const Value& subject, const Value& key, Budget& budget);
Value slice_of(const Value& subject, const Value& start, const Value& stop, const Value& step,
               Budget& budget);
Value apply_operator(std::string_view sign, const Value& left, const Value& right, Budget& budget);

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments,
                   Budget& budget);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments,
                Budget& budget);
Value call_method(std::string_view name, const Value& subject, const Arguments& arguments,
                  Budget& budget);
Value call_function(std::string_view name, const Arguments& arguments, const std::tm& now,
                    Budget& budget);
bool is_function(std::string_view name);

}  // namespace switchyard::data::jinja
