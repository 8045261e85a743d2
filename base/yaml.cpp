#include "base/yaml.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <span>
#include <sstream>

#include "base/error.h"
#include "base/text.h"

namespace switchyard {
namespace {

// Aliases multiply, so a small file can stand for a huge or endless tree.
constexpr int kMaxDepth = 32;
constexpr int kMaxNodes = 200'000;
constexpr size_t kMaxKeysInSection = 1000;  // Json finds a key by a linear search.
constexpr uintmax_t kMaxMebibytes = 4;

// Text that is pasted from a web page has these, and to YAML they are letters.
constexpr const char* kNoBreakSpace = "\u00A0";

// Old Macs end lines with CR alone, which YAML allows but yaml-cpp does not.
std::string with_line_feeds(std::string text) {
  for (size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at + 1)) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
  return text;
}

const char* hint_for(const std::string& text) {
  if (text.find("\n\t") != std::string::npos) return " (indent with spaces, not tabs)";
  return text.find(kNoBreakSpace) != std::string::npos ? " (the file has no-break spaces)" : "";
}

// yaml-cpp never gets past a comma between documents: it finds empty ones there for ever.
class StrayComma : YAML::EventHandler {
 public:
  static void refuse(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    for (StrayComma handler; parser.HandleNextDocument(handler);) {
    }
  }

 private:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;

  void OnDocumentStart(Mark mark) override {
    if (std::exchange(last_start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "a comma outside a list");
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark, YAML::anchor_t) override {}
  void OnAlias(Mark, YAML::anchor_t) override {}
  void OnScalar(Mark, Text, YAML::anchor_t, Text) override {}
  void OnSequenceStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

  int last_start_ = -1;
};

class Converter {
 public:
  // `file` is empty for a flag's value.
  explicit Converter(std::string file) : file_(std::move(file)) {}

  YamlNode parse(const std::string& text) {
    // yaml-cpp takes hundreds of bytes for each of these before a value can be counted.
    const auto separates = [](char c) { return c == ',' || c == '\n' || c == '[' || c == '{'; };
    require(std::ranges::count_if(text, separates) <= int64_t{2} * kMaxNodes,
            "{}: more than {} values or lines", where(YAML::Mark()), kMaxNodes);
    try {
      StrayComma::refuse(text);
      std::vector<YAML::Node> documents = YAML::LoadAll(text);
      std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
      if (documents.empty()) return convert(YAML::Node(), 0);
      if (documents.size() > 1) reject("{}: a second YAML document", where(documents[1].Mark()));
      return convert(documents[0], 0);
    } catch (const YAML::DeepRecursion& error) {
      reject("{}: nested more than {} deep", where(error.mark), kMaxDepth);
    } catch (const YAML::Exception& error) {
      reject("{}: invalid YAML: {}{}", where(error.mark), error.msg, hint_for(text));
    }
  }

 private:
  std::string where(const YAML::Mark& mark) const {
    return file_.empty() ? "command line" : fmt::format("{}:{}", file_, std::max(mark.line, 0) + 1);
  }

  static void require_plain_spaces(const std::string& word, const std::string& where) {
    require(!word.starts_with(kNoBreakSpace) && !word.ends_with(kNoBreakSpace) &&
                word.find(std::string(":") + kNoBreakSpace) == std::string::npos,
            "{}: '{}' has a no-break space (U+00A0); type an ordinary one", where, word);
  }

  std::string counted_text(const YAML::Node& scalar) {
    bytes_ += scalar.Scalar().size();
    require(bytes_ <= kMaxMebibytes << 20, "{}: aliases make the job larger than {} MiB",
            where(scalar.Mark()), kMaxMebibytes);
    return scalar.Scalar();
  }

  // `<<: *anchor` supplies the keys that a section lacks. Of a list, the first wins.
  static void merge(YamlNode& section, std::set<std::string>& seen) {
    const auto place = std::ranges::find(section.children, "<<", &YamlNode::key);
    YamlNode given = std::move(*place);
    section.children.erase(place);
    const bool is_list = given.kind == YamlNode::Kind::kList;
    for (YamlNode& source : is_list ? std::span(given.children) : std::span(&given, 1)) {
      require(source.kind == YamlNode::Kind::kMap, "{}: << takes a section, as in `<<: *anchor`",
              given.where);
      for (YamlNode& child : source.children) {
        if (seen.insert(child.key).second) section.children.push_back(std::move(child));
      }
    }
  }

  YamlNode convert(const YAML::Node& node, int depth) {
    YamlNode out;
    out.where = where(node.Mark());
    require(depth <= kMaxDepth, "{}: nested more than {} deep", out.where, kMaxDepth);
    require(++nodes_ <= kMaxNodes, "{}: more than {} values", out.where, kMaxNodes);
    if (node.IsScalar()) {
      out.kind = YamlNode::Kind::kScalar;
      out.text = counted_text(node);
      out.quoted = node.Tag() == "!";
      if (!out.quoted) require_plain_spaces(out.text, out.where);
    } else if (node.IsSequence()) {
      out.kind = YamlNode::Kind::kList;
      for (const YAML::Node& item : node) out.children.push_back(convert(item, depth + 1));
    } else if (node.IsMap()) {
      out.kind = YamlNode::Kind::kMap;
      std::set<std::string> seen;
      for (const auto& entry : node) {
        YamlNode child = convert(entry.second, depth + 1);
        child.where = where(entry.first.Mark());
        require(entry.first.IsScalar(), "{}: a key must be a word", child.where);
        child.key = counted_text(entry.first);
        require_plain_spaces(child.key, child.where);
        require(seen.insert(child.key).second, "{}: repeated key '{}'; merge the two", child.where,
                child.key);
        out.children.push_back(std::move(child));
      }
      if (seen.contains("<<")) merge(out, seen);
      require(out.children.size() <= kMaxKeysInSection, "{}: more than {} keys in one section",
              out.where, kMaxKeysInSection);
    }
    return out;
  }

  std::string file_;
  int nodes_ = 0;
  size_t bytes_ = 0;
};

template <typename T>
std::optional<T> parse_number(const YamlNode& node) {
  if (node.kind != YamlNode::Kind::kScalar) return std::nullopt;
  std::string digits = node.text.substr(node.text.starts_with('+') ? 1 : 0);
  std::erase(digits, '_');
  T value{};
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

void emit(const Json& value, int indent, std::string& out) {
  if (value.is_object() && !value.empty()) {
    for (const auto& [key, child] : value.items()) {
      const bool is_plain = !key.empty() && std::ranges::all_of(key, [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '_';
      });
      out += fmt::format(
          "\n{:{}}{}:", "", indent,
          is_plain ? key : Json(key).dump(-1, ' ', false, Json::error_handler_t::replace));
      emit(child, indent + 2, out);
    }
    return;
  }
  std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);  // JSON is YAML.
  // YAML 1.1 readers take 1e-08 for a string.
  if (value.is_number_float() && text.find('.') == std::string::npos) {
    text.insert(std::min(text.find('e'), text.size()), ".0");
  }
  out += " " + text;
}

}  // namespace

std::optional<bool> YamlNode::as_bool() const {
  std::string word = text;
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<int64_t> YamlNode::as_int() const {
  if (const auto exact = parse_number<int64_t>(*this)) return exact;
  // 1e3 is a thousand everywhere; 1.000 is one here and a thousand there.
  const auto real = text.find_first_of("eE") == std::string::npos ? std::nullopt : as_double();
  if (!real || *real != std::trunc(*real) || std::abs(*real) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*real);
}

std::optional<double> YamlNode::as_double() const {
  const auto value = parse_number<double>(*this);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

Json YamlNode::to_json() const {
  if (kind == Kind::kNull) return nullptr;
  if (kind == Kind::kScalar) {
    if (quoted) return text;
    if (const auto flag = as_bool()) return *flag;
    if (const auto whole = parse_number<int64_t>(*this)) return *whole;
    if (const auto real = as_double()) return *real;
    return text;
  }
  Json out = kind == Kind::kList ? Json::array() : Json::object();
  for (const YamlNode& child : children) {
    (kind == Kind::kList ? out[out.size()] : out[child.key]) = child.to_json();
  }
  return out;
}

std::string YamlNode::describe() const {
  if (kind == Kind::kScalar) return "'" + text + "'";
  if (kind == Kind::kNull) return "nothing";
  return kind == Kind::kList ? "a list" : "a section";
}

YamlNode read_yaml(const fs::path& path) {
  std::error_code unknown;
  require(fs::file_size(path, unknown) <= kMaxMebibytes << 20 || unknown,
          "{} is too large: a job may have at most {} MiB", path.string(), kMaxMebibytes);
  return Converter(path.string()).parse(with_line_feeds(read_text(path)));
}

YamlNode parse_yaml_flag(const std::string& text) { return Converter("").parse(text); }

std::string to_yaml(const Json& value) {
  std::string out;
  emit(value, 0, out);
  return out.substr(1) + "\n";
}

}  // namespace switchyard
