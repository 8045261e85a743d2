#include "data/arrow/csv_parser.h"

#include <arrow/csv/parser.h>

#include <algorithm>
#include <optional>

#include "data/arrow/row_stream.h"

namespace switchyard::data {
namespace {

constexpr size_t kLongestRow = size_t{1} << 29;

// Arrow has no option for this, and would take a quote after the space as part of the cell.
std::string without_padding(std::string_view text, char separator) {
  std::string bare;
  bool is_quoted = false;
  char previous = separator;
  for (const char c : text) {
    if (c == '"' && (is_quoted || previous == separator || previous == '"')) is_quoted = !is_quoted;
    if (c != ' ' || previous != separator || is_quoted) bare += c;
    previous = c;
  }
  return bare;
}

// A line ends with LF, CR or both.
int64_t count_lines(std::string_view text) {
  int64_t count = 0;
  for (size_t i = 0; i < text.size(); ++i)
    count += text[i] == '\r' || (text[i] == '\n' && (i == 0 || text[i - 1] != '\r'));
  return count;
}

// The first row of `text`, unless a quote stays open to its end.
std::optional<CsvRow> parse_row(std::string_view text, CsvDialect dialect, bool with_quotes) {
  const std::string bare = dialect.is_padded ? without_padding(text, dialect.separator) : "";
  if (dialect.is_padded) text = bare;
  arrow::csv::ParseOptions options;
  options.delimiter = dialect.separator;
  options.quoting = with_quotes;
  options.ignore_empty_lines = false;
  arrow::csv::BlockParser parser(options, /*num_cols=*/-1, /*first_row=*/-1, /*max_num_rows=*/1);
  uint32_t size = 0;
  if (!parser.Parse(text, &size).ok() || parser.num_rows() == 0) return std::nullopt;

  // Arrow drops the quotes of `"Stop," he said` without a word. Writing the row again shows that.
  CsvRow row{.lines = count_lines(text.substr(0, size))};
  std::string again;
  check(parser.VisitLastRow([&](const uint8_t* data, uint32_t length, bool is_quoted) {
    if (!row.cells.empty()) again += dialect.separator;
    const std::string& cell = row.cells.emplace_back(reinterpret_cast<const char*>(data), length);
    if (is_quoted) again += '"';
    for (const char c : cell) again.append(is_quoted && c == '"' ? 2 : 1, c);
    if (is_quoted) again += '"';
    return arrow::Status::OK();
  }));
  row.has_stray_quote = !text.starts_with(again);
  return row;
}

}  // namespace

CsvRow CsvParser::peek(size_t offset, CsvDialect dialect) {
  std::optional<CsvRow> row;
  size_t tried = 0;
  for (int64_t count = 1; !row && tried < kLongestRow; count *= 2) {
    const std::string_view text = lines(offset, count);
    if (text.empty()) return {};
    if (std::exchange(tried, text.size()) == text.size()) break;
    row = parse_row(text, dialect, /*with_quotes=*/true);
  }
  if (!row || row->has_stray_quote) {
    row = parse_row(lines(offset, 1), dialect, /*with_quotes=*/false);
    if (!row) throw std::runtime_error("a line cannot be read as CSV");
    row->has_stray_quote = true;
  }
  row->bytes = lines(offset, row->lines).size();
  return *std::move(row);
}

void CsvParser::consume(size_t bytes) {
  start_ += bytes;
  if (start_ > text_.size() / 2) text_.erase(0, std::exchange(start_, 0));
}

std::string_view CsvParser::lines(size_t offset, int64_t count) {
  const size_t begin = start_ + offset;
  size_t end = begin;
  while (count > 0) {
    end = std::find_if(text_.begin() + end, text_.end(),
                       [](char c) { return c == '\r' || c == '\n'; }) -
          text_.begin();
    if (end - begin > 2 * kLongestRow) throw std::runtime_error("a row is longer than 1 GiB");
    if (end + 1 >= text_.size() && read_more()) continue;  // An LF may follow a CR.
    if (end == text_.size()) break;
    end += text_.compare(end, 2, "\r\n") == 0 ? 2 : 1;
    --count;
  }
  return std::string_view(text_).substr(begin, end - begin);
}

bool CsvParser::read_more() {
  if (at_end_) return false;
  at_end_ = !host_.read_text(text_);
  if (at_end_ && !text_.ends_with('\n')) text_ += '\n';
  return true;
}

}  // namespace switchyard::data
