#include "data/arrow/row_stream.h"

namespace switchyard::data {

size_t RowStream::read(std::span<char> buffer) {
  size_t filled = 0;
  while (filled < buffer.size()) {
    if (used_ == json_.size()) {
      json_.clear();
      used_ = 0;
      if (!write_row(json_)) break;
    }
    const size_t count = json_.copy(&buffer[filled], buffer.size() - filled, used_);
    used_ += count;
    filled += count;
  }
  return filled;
}

ByteStream* switchyard_open_table(const DataFile& file, std::unique_ptr<TableHost> host) {
  if (file.kind == DataFile::Kind::kCsv) return open_csv_rows(std::move(host)).release();
  const auto open = file.kind == DataFile::Kind::kParquet ? open_parquet_rows : open_arrow_rows;
  return open(file.path, *host).release();
}

}  // namespace switchyard::data
