// A Parquet file's rows as JSON Lines, so that one reader of records serves both.

#include <arrow/array.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>
#include <parquet/schema.h>

#include <algorithm>
#include <numeric>

#include "data/parquet.h"

namespace switchyard::data {
namespace {

// These two bound the memory, however large a row group is.
constexpr int64_t kRowsPerBatch = 128;
constexpr int64_t kBufferBytes = 1 << 20;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T unwrap(arrow::Result<T> result) {
  check(result.status());
  return result.MoveValueUnsafe();
}

void write_string(std::string_view text, std::string& json) {
  constexpr std::string_view kHex = "0123456789abcdef";
  const auto is_special = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  json += '"';
  while (!text.empty()) {
    const size_t plain = std::ranges::find_if(text, is_special) - text.begin();
    json += text.substr(0, plain);
    if (plain == text.size()) break;
    json += {'\\', 'u', '0', '0', kHex[text[plain] >> 4], kHex[text[plain] & 15]};
    text.remove_prefix(plain + 1);
  }
  json += '"';
}

void write_value(const arrow::Array& array, int64_t i, std::string& json);

template <typename Array>
void write_text(const arrow::Array& array, int64_t i, std::string& json) {
  write_string(static_cast<const Array&>(array).GetView(i), json);
}

template <typename Array>
void write_list(const arrow::Array& array, int64_t i, std::string& json) {
  const auto& list = static_cast<const Array&>(array);
  json += '[';
  for (int64_t item = 0; item < list.value_length(i); ++item) {
    if (item > 0) json += ',';
    write_value(*list.values(), list.value_offset(i) + item, json);
  }
  json += ']';
}

// A struct has the fields of every row in the file, so inside a row, null stands for absent.
void write_struct(const arrow::StructArray& array, int64_t i, bool with_nulls, std::string& json) {
  json += '{';
  for (int field = 0; field < array.num_fields(); ++field) {
    if (!with_nulls && array.field(field)->IsNull(i)) continue;
    if (json.back() != '{') json += ',';
    write_string(array.struct_type()->field(field)->name(), json);
    json += ':';
    write_value(*array.field(field), i, json);
  }
  json += '}';
}

void write_value(const arrow::Array& array, int64_t i, std::string& json) {
  using Type = arrow::Type;
  if (array.IsNull(i)) {
    json += "null";
    return;
  }
  switch (array.type_id()) {
    case Type::STRING:
    case Type::BINARY:
      return write_text<arrow::BinaryArray>(array, i, json);
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY:
      return write_text<arrow::LargeBinaryArray>(array, i, json);
    case Type::STRING_VIEW:
    case Type::BINARY_VIEW:
      return write_text<arrow::BinaryViewArray>(array, i, json);
    case Type::LIST:
      return write_list<arrow::ListArray>(array, i, json);
    case Type::LARGE_LIST:
      return write_list<arrow::LargeListArray>(array, i, json);
    case Type::FIXED_SIZE_LIST:
      return write_list<arrow::FixedSizeListArray>(array, i, json);
    case Type::STRUCT:
      return write_struct(static_cast<const arrow::StructArray&>(array), i, false, json);
    case Type::DICTIONARY: {
      const auto& coded = static_cast<const arrow::DictionaryArray&>(array);
      return write_value(*coded.dictionary(), coded.GetValueIndex(i), json);
    }
    default:
      if (array.type_id() != Type::BOOL && !arrow::is_numeric(array.type_id())) {
        throw std::runtime_error("values of type " + array.type()->ToString() +
                                 " are not supported");
      }
      json += unwrap(array.GetScalar(i))->ToString();
  }
}

std::vector<int> find_leaves(const parquet::SchemaDescriptor& schema,
                             const std::vector<std::string>& columns) {
  std::vector<int> leaves;
  for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
    if (std::ranges::count(columns, schema.GetColumnRoot(leaf)->name()) > 0) leaves.push_back(leaf);
  }
  if (!leaves.empty()) return leaves;
  std::string names;
  for (int i = 0; i < schema.group_node()->field_count(); ++i) {
    names += (i > 0 ? ", " : "") + schema.group_node()->field(i)->name();
  }
  throw std::runtime_error("it has no column '" + columns.front() + "', but " + names +
                           "; name the one with the text as text_field");
}

class ParquetStream final : public ByteStream {
 public:
  ParquetStream(const fs::path& path, const std::vector<std::string>& columns)
      : file_bytes_(static_cast<double>(fs::file_size(path))) {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    pages.set_buffer_size(kBufferBytes);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties arrays;
    arrays.set_pre_buffer(false);
    arrays.set_batch_size(kRowsPerBatch);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.OpenFile(path, /*memory_map=*/false, pages));
    const auto metadata = builder.raw_reader()->metadata();
    num_rows_ = metadata->num_rows();
    file_ = unwrap(builder.properties(arrays)->Build());
    std::vector<int> row_groups(metadata->num_row_groups());
    std::iota(row_groups.begin(), row_groups.end(), 0);
    batches_ =
        unwrap(file_->GetRecordBatchReader(row_groups, find_leaves(*metadata->schema(), columns)));
  }

  size_t read(std::span<char> buffer) override {
    size_t filled = 0;
    while (filled < buffer.size() && (used_ < json_.size() || convert_batch())) {
      const size_t count = json_.copy(&buffer[filled], buffer.size() - filled, used_);
      used_ += count;
      filled += count;
    }
    return filled;
  }

  int64_t position() const override {
    return static_cast<int64_t>(file_bytes_ * rows_read_ / std::max<int64_t>(num_rows_, 1));
  }

 private:
  bool convert_batch() {
    const std::shared_ptr<arrow::RecordBatch> batch = unwrap(batches_->Next());
    if (!batch) return false;
    const std::shared_ptr<arrow::StructArray> rows = unwrap(batch->ToStructArray());
    json_.clear();
    used_ = 0;
    for (int64_t row = 0; row < rows->length(); ++row) {
      write_struct(*rows, row, true, json_);
      json_ += '\n';
    }
    rows_read_ += rows->length();
    return true;
  }

  double file_bytes_;
  int64_t num_rows_;
  int64_t rows_read_ = 0;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::string json_;
  size_t used_ = 0;
};

}  // namespace

ByteStream* switchyard_open_parquet(const fs::path& path, const std::vector<std::string>& columns) {
  return new ParquetStream(path, columns);
}

}  // namespace switchyard::data
