#include "data/arrow/json_writer.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "data/arrow/row_stream.h"

namespace switchyard::data {
namespace {

using Type = arrow::Type;

template <typename Array>
const Array& as(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

std::string spelling(const arrow::Array& array, int64_t i) {
  return unwrap(array.GetScalar(i))->ToString();
}

template <typename Number>
void write_number(Number number, std::string& json) {
  if (!std::isfinite(static_cast<double>(number))) {
    json += "null";
    return;
  }
  std::array<char, 32> buffer{};
  const std::string_view digits(buffer.data(),
                                std::to_chars(buffer.begin(), buffer.end(), number).ptr);
  json += digits;
  // A template writes 2.0 and 2 differently.
  if (std::is_floating_point_v<Number> && digits.find_first_of(".e") == std::string_view::npos)
    json += ".0";
}

// In ISO 8601, which is the text that Arrow's JSON reader turns into a timestamp.
void write_timestamp(std::string text, std::string& json) {
  std::ranges::replace(text, ' ', 'T');
  if (const size_t point = text.find('.'); point != std::string::npos) {
    const size_t end = std::min(text.find_first_not_of('0', point + 1), text.size());
    if (end == text.size() || text[end] == 'Z') text.erase(point, end - point);
  }
  write_string(text, json);
}

template <typename List>
void write_list(const List& list, int64_t i, std::string& json) {
  json += '[';
  for (int64_t item = 0; item < list.value_length(i); ++item) {
    if (item > 0) json += ',';
    write_value(*list.values(), list.value_offset(i) + item, json);
  }
  json += ']';
}

void write_map(const arrow::MapArray& map, int64_t i, std::string& json) {
  json += '{';
  for (int64_t item = map.value_offset(i); item < map.value_offset(i) + map.value_length(i);
       ++item) {
    write_key(spelling(*map.keys(), item), json);
    write_value(*map.items(), item, json);
  }
  json += '}';
}

// A struct has the fields of every row in the file, so null stands for absent.
void write_struct(const arrow::StructArray& array, int64_t i, std::string& json) {
  json += '{';
  for (int index = 0; index < array.num_fields(); ++index) {
    const arrow::Array& field = *array.field(index);
    const std::string& name = array.struct_type()->field(index)->name();
    if (field.IsNull(i)) continue;
    write_key(name, json);
    // This is how datasets stores an image or a sound. It is enough to know that there is one.
    if (name == "bytes" && arrow::is_base_binary_like(field.type_id())) {
      json += "true";
    } else {
      write_value(field, i, json);
    }
  }
  json += '}';
}

void write_extension(const arrow::ExtensionArray& array, int64_t i, std::string& json) {
  if (array.extension_type()->extension_name() != "arrow.json")
    return write_value(*array.storage(), i, json);
  std::string text = spelling(*array.storage(), i);
  std::ranges::replace(text, '\n', ' ');  // A row is one line.
  json += text;
}

}  // namespace

void write_string(std::string_view text, std::string& json) {
  constexpr std::string_view kHex = "0123456789abcdef";
  const auto is_special = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  json += '"';
  while (!text.empty()) {
    const size_t plain = std::ranges::find_if(text, is_special) - text.begin();
    json += text.substr(0, plain);
    if (plain == text.size()) break;
    const char special = text[plain];
    json += '\\';
    json += special < ' ' ? std::string{'u', '0', '0', kHex[special >> 4], kHex[special & 15]}
                          : std::string{special};
    text.remove_prefix(plain + 1);
  }
  json += '"';
}

void write_key(std::string_view key, std::string& json) {
  if (json.back() != '{') json += ',';
  write_string(key, json);
  json += ':';
}

void write_value(const arrow::Array& array, int64_t i, std::string& json) {
  if (array.IsNull(i)) {
    json += "null";
    return;
  }
  switch (array.type_id()) {
    case Type::STRING:
    case Type::BINARY:
      return write_string(as<arrow::BinaryArray>(array).GetView(i), json);
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY:
      return write_string(as<arrow::LargeBinaryArray>(array).GetView(i), json);
    case Type::STRING_VIEW:
    case Type::BINARY_VIEW:
      return write_string(as<arrow::BinaryViewArray>(array).GetView(i), json);
    case Type::INT32:
      return write_number(as<arrow::Int32Array>(array).Value(i), json);
    case Type::INT64:
      return write_number(as<arrow::Int64Array>(array).Value(i), json);
    case Type::FLOAT:
      return write_number(as<arrow::FloatArray>(array).Value(i), json);
    case Type::DOUBLE:
      return write_number(as<arrow::DoubleArray>(array).Value(i), json);
    case Type::TIMESTAMP:
      return write_timestamp(spelling(array, i), json);
    case Type::DATE32:
    case Type::DATE64:
    case Type::TIME32:
    case Type::TIME64:
      return write_string(spelling(array, i), json);
    case Type::LIST:
      return write_list(as<arrow::ListArray>(array), i, json);
    case Type::LARGE_LIST:
      return write_list(as<arrow::LargeListArray>(array), i, json);
    case Type::FIXED_SIZE_LIST:
      return write_list(as<arrow::FixedSizeListArray>(array), i, json);
    case Type::MAP:
      return write_map(as<arrow::MapArray>(array), i, json);
    case Type::STRUCT:
      return write_struct(as<arrow::StructArray>(array), i, json);
    case Type::EXTENSION:
      return write_extension(as<arrow::ExtensionArray>(array), i, json);
    case Type::DICTIONARY: {
      const auto& coded = as<arrow::DictionaryArray>(array);
      return write_value(*coded.dictionary(), coded.GetValueIndex(i), json);
    }
    default:
      if (array.type_id() != Type::BOOL && !arrow::is_numeric(array.type_id()) &&
          !arrow::is_decimal(array.type_id())) {
        throw std::runtime_error("values of type " + array.type()->ToString() +
                                 " are not supported");
      }
      json += spelling(array, i);
  }
}

}  // namespace switchyard::data
