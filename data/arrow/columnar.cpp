// Parquet files, and Arrow's own in both their forms: the stream that datasets saves, and Feather.

#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>
#include <parquet/schema.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "data/arrow/json_writer.h"
#include "data/arrow/row_stream.h"

namespace switchyard::data {
namespace {

// These two bound the memory, however large a row group is.
constexpr int64_t kRowsPerBatch = 128;
constexpr int64_t kBufferBytes = 1 << 20;

using Batch = std::shared_ptr<arrow::RecordBatch>;

void require_records(const std::vector<std::string>& columns, const TableHost& host) {
  const std::string objection = host.objection(columns);
  if (!objection.empty()) throw std::runtime_error(objection);
}

class BatchRows : public RowStream {
  virtual Batch next_batch() = 0;  // Null at the end.

  bool write_row(std::string& json) final {
    for (; !batch_ || row_ == batch_->num_rows(); row_ = 0) {
      batch_ = next_batch();
      if (!batch_) return false;
    }
    json += '{';
    for (int column = 0; column < batch_->num_columns(); ++column) {
      write_key(batch_->column_name(column), json);
      write_value(*batch_->column(column), row_, json);
    }
    json += "}\n";
    ++row_;
    return true;
  }

  Batch batch_;
  int64_t row_ = 0;
};

class ParquetRows final : public BatchRows {
 public:
  ParquetRows(const fs::path& path, const TableHost& host)
      : file_bytes_(static_cast<double>(fs::file_size(path))) {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    pages.set_buffer_size(kBufferBytes);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties arrays;
    arrays.set_pre_buffer(false);
    arrays.set_batch_size(kRowsPerBatch);
    arrays.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.OpenFile(path, /*memory_map=*/false, pages));
    const auto metadata = builder.raw_reader()->metadata();
    num_rows_ = metadata->num_rows();
    file_ = unwrap(builder.properties(arrays)->Build());
    std::vector<int> row_groups(metadata->num_row_groups());
    std::iota(row_groups.begin(), row_groups.end(), 0);
    batches_ = unwrap(file_->GetRecordBatchReader(row_groups, leaves(*metadata->schema(), host)));
  }

  int64_t position() const override {
    return static_cast<int64_t>(file_bytes_ * rows_read_ / std::max<int64_t>(num_rows_, 1));
  }

 private:
  static std::vector<int> leaves(const parquet::SchemaDescriptor& schema, const TableHost& host) {
    std::vector<std::string> columns;
    std::vector<int> leaves;
    for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
      const std::string& column = schema.GetColumnRoot(leaf)->name();
      if (columns.empty() || columns.back() != column) columns.push_back(column);
      if (host.is_read(column)) leaves.push_back(leaf);
    }
    require_records(columns, host);
    return leaves;
  }

  Batch next_batch() override {
    Batch batch = unwrap(batches_->Next());
    if (batch) rows_read_ += batch->num_rows();
    return batch;
  }

  double file_bytes_;
  int64_t num_rows_;
  int64_t rows_read_ = 0;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
};

class ArrowRows final : public BatchRows {
 public:
  ArrowRows(const fs::path& path, const TableHost& host)
      : file_(unwrap(arrow::io::ReadableFile::Open(path))), file_bytes_(unwrap(file_->GetSize())) {
    constexpr std::string_view kFileMagic = "ARROW1";
    if (unwrap(file_->ReadAt(0, kFileMagic.size()))->ToString() == kFileMagic) {
      indexed_ = unwrap(arrow::ipc::RecordBatchFileReader::Open(file_));
    } else {
      check(file_->Seek(0));
      stream_ = unwrap(arrow::ipc::RecordBatchStreamReader::Open(file_));
    }
    const auto names = (indexed_ ? indexed_->schema() : stream_->schema())->field_names();
    require_records(names, host);
    for (int column = 0; column < std::ssize(names); ++column) {
      if (host.is_read(names[column])) columns_.push_back(column);
    }
  }

  int64_t position() const override {
    if (stream_) return unwrap(file_->Tell());
    return file_bytes_ / std::max(indexed_->num_record_batches(), 1) * batches_read_;
  }

 private:
  Batch next_batch() override {
    if (indexed_ && batches_read_ == indexed_->num_record_batches()) return nullptr;
    Batch batch = unwrap(indexed_ ? indexed_->ReadRecordBatch(batches_read_++) : stream_->Next());
    if (!batch) return nullptr;
    batch = unwrap(batch->SelectColumns(columns_));
    check(batch->ValidateFull());  // The offsets come straight from the file.
    return batch;
  }

  std::shared_ptr<arrow::io::ReadableFile> file_;
  int64_t file_bytes_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;  // One of these two.
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::vector<int> columns_;
  int batches_read_ = 0;
};

}  // namespace

std::unique_ptr<RowStream> open_parquet_rows(const fs::path& path, const TableHost& host) {
  return std::make_unique<ParquetRows>(path, host);
}

std::unique_ptr<RowStream> open_arrow_rows(const fs::path& path, const TableHost& host) {
  return std::make_unique<ArrowRows>(path, host);
}

}  // namespace switchyard::data
