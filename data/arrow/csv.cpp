// CSV and TSV files as spreadsheets save them. Every cell is text, and is kept as it is.

#include <algorithm>
#include <optional>

#include "data/arrow/csv_parser.h"
#include "data/arrow/json_writer.h"
#include "data/arrow/row_stream.h"

namespace switchyard::data {
namespace {

constexpr int64_t kMostTitleLines = 30;
constexpr char kNoSeparator = '\x1F';  // In a table of one column, a comma is part of the text.

bool is_blank(std::string_view cell) { return cell.find_first_not_of(" \t") == std::string::npos; }

bool is_number(std::string_view cell) {
  return !is_blank(cell) && cell.find_first_not_of("0123456789.,- ") == std::string::npos;
}

int64_t count_filled(const CsvRow& row) {
  return std::ssize(row.cells) - std::ranges::count_if(row.cells, is_blank);
}

// A line read as the names of the columns.
struct Header {
  CsvDialect dialect;
  CsvRow row;
  std::vector<std::string> fields;
  bool names_records = false;
  int64_t last_line = 0;
  size_t end = 0;
};

class CsvRows final : public RowStream {
 public:
  explicit CsvRows(std::unique_ptr<TableHost> host)
      : host_(std::move(host)), parser_(*host_), header_(find_header()) {
    parser_.consume(header_.end);
    if (header_.fields.size() == 1) header_.dialect.separator = kNoSeparator;
    for (size_t column = 0; column < header_.fields.size(); ++column) {
      const std::string& field = header_.fields[column];
      if (!host_->is_read(field)) continue;
      if (std::ranges::count(header_.fields, field) > 1)
        throw std::runtime_error("more than one column is named '" + field + "'");
      columns_.push_back(column);
    }
  }

  int64_t position() const override { return host_->position(); }

 private:
  Header header_at(size_t offset, CsvDialect dialect) {
    Header header{dialect, parser_.peek(offset, dialect)};
    for (const std::string& cell : header.row.cells) {
      // Beside a column that has a field's very name, one in another letter case is not that field.
      const std::string field = host_->field_of_heading(cell);
      header.fields.push_back(std::ranges::count(header.row.cells, field) > 0 ? cell : field);
    }
    header.names_records = host_->objection(header.fields).empty();
    header.end = offset + header.row.bytes;
    return header;
  }

  // The separator is the one that gives known names, and then the most columns.
  Header best_header_at(size_t offset) {
    const auto rank = [](const Header& header) {
      return std::tuple(header.names_records, !header.row.has_stray_quote, header.fields.size());
    };
    Header best = header_at(offset, {','});
    for (const char separator : {'\t', ';', '|'}) {
      if (Header other = header_at(offset, {separator}); rank(other) > rank(best))
        best = std::move(other);
    }
    const std::vector<std::string>& cells = best.row.cells;
    const auto is_padded = [](const std::string& cell) { return cell.empty() || cell[0] == ' '; };
    if (cells.size() > 1 && !cells[1].empty() &&
        std::all_of(cells.begin() + 1, cells.end(), is_padded))
      return header_at(offset, {best.dialect.separator, true});
    return best;
  }

  // The first line that names a record's fields. Titles may stand above it, but no row of data: it
  // must follow a blank line, or be wider than all before it.
  Header find_header() {
    std::optional<Header> found;
    Header widest;
    bool follows_blank = true;
    for (Header line; line.last_line < kMostTitleLines;) {
      const int64_t first_line = line.last_line;
      line = best_header_at(line.end);
      if (line.row.lines == 0) break;
      line.last_line = first_line + line.row.lines;
      const int64_t filled = count_filled(line.row);
      const bool is_widest = filled > count_filled(widest.row);
      const bool may_be_header =
          (follows_blank || (is_widest && !found)) &&
          (first_line == 0 || std::ranges::none_of(line.row.cells, is_number));
      if (line.names_records && may_be_header) {
        if (filled > 1) return line;
        if (!found) found = line;  // One word, such as Messages, may yet be a title.
      }
      if (is_widest) widest = line;
      follows_blank = filled == 0;
    }
    if (found) return *found;
    if (widest.fields.empty()) return {};
    const std::string objection = host_->objection(widest.fields);
    throw std::runtime_error(objection.empty() ? "its first row must name the columns" : objection);
  }

  bool write_row(std::string& json) override {
    const CsvRow row = parser_.peek(0, header_.dialect);
    if (row.lines == 0) return false;
    parser_.consume(row.bytes);
    json.append(std::exchange(header_.last_line, 0), '\n');
    // The header comes again where files were joined.
    if (count_filled(row) > 0 && (row.cells != header_.row.cells || row.cells.size() == 1)) {
      if (const std::string fault = fault_of(row); fault.empty()) {
        write_record(row, json);
      } else {
        json += kBadRowMark + fault;
      }
    }
    json.append(row.lines, '\n');
    return true;
  }

  std::string fault_of(const CsvRow& row) const {
    // Tab-separated files are often written with no quoting at all.
    if (row.has_stray_quote && header_.dialect.separator != '\t')
      return "a quote is out of place or never closes; inside a quoted cell, write it twice";
    // Blank cells at the end of a row or of the header count for nothing.
    const auto is_blank_from = [](const CsvRow& of, size_t first) {
      return first >= of.cells.size() ||
             std::all_of(of.cells.begin() + first, of.cells.end(), is_blank);
    };
    if (is_blank_from(row, header_.fields.size()) && is_blank_from(header_.row, row.cells.size()))
      return "";
    return "the header has " + std::to_string(header_.fields.size()) + " cells, but this row has " +
           std::to_string(row.cells.size()) +
           "; put quotes around a cell that holds a separator or a line break";
  }

  void write_record(const CsvRow& row, std::string& json) const {
    json += '{';
    for (const size_t column : columns_) {
      const std::string& field = header_.fields[column];
      write_key(field, json);
      if (row.cells.at(column).empty() && !host_->may_be_blank(field)) {
        json += "null";
      } else {
        write_string(row.cells[column], json);
      }
    }
    json += '}';
  }

  std::unique_ptr<TableHost> host_;
  CsvParser parser_;
  Header header_;
  std::vector<size_t> columns_;  // Those that are read.
};

}  // namespace

std::unique_ptr<RowStream> open_csv_rows(std::unique_ptr<TableHost> host) {
  return std::make_unique<CsvRows>(std::move(host));
}

}  // namespace switchyard::data
