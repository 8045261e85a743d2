#include "formats/gguf_layout.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <set>

#include "base/error.h"

namespace switchyard::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kGgufMagic = "GGUF";
constexpr uint32_t kVersion = 3;
constexpr size_t kAlignment = 32;
constexpr uint32_t kMaxGgufDimensions = 4;

// The tags of metadata, and the bytes that a value of each takes. Strings and arrays vary.
enum Tag : uint8_t { kUint32 = 4, kInt32 = 5, kFloat32 = 6, kBool = 7, kString = 8, kArray = 9 };
constexpr size_t kTagBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

size_t padded(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

template <typename Value>
constexpr uint32_t tag_of() {
  if (std::is_same_v<Value, uint32_t>) return kUint32;
  if (std::is_same_v<Value, int32_t>) return kInt32;
  if (std::is_same_v<Value, float>) return kFloat32;
  if (std::is_same_v<Value, bool>) return kBool;
  return std::is_same_v<Value, std::string> ? kString : kArray;
}

template <typename Number>
void put(std::string& out, Number number) {
  static_assert(std::is_arithmetic_v<Number>);
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void put(std::string& out, const std::string& text) {
  put<uint64_t>(out, text.size());
  out += text;
}

template <typename Element>
void put(std::string& out, const std::vector<Element>& elements) {
  put(out, tag_of<Element>());
  put<uint64_t>(out, elements.size());
  for (const Element& element : elements) put(out, element);
}

class Parser {
 public:
  Parser(std::string_view file, std::string name)
      : file_(file), rest_(file), name_(std::move(name)) {}

  std::vector<GgufEntry> parse() {
    expect(take(kGgufMagic.size()) == kGgufMagic, "it does not start as one");
    expect(number<uint32_t>() == kVersion, "its version is not 3");
    const auto num_tensors = number<uint64_t>();
    for (auto left = number<uint64_t>(); left > 0; --left) {
      expect(text() != "general.alignment", "it has an alignment of its own");
      skip_value();
    }
    std::vector<GgufEntry> entries;
    while (entries.size() < num_tensors) entries.push_back(entry());

    const size_t start = padded(file_.size() - rest_.size());
    size_t end = start;
    std::set<std::string_view> names;
    for (GgufEntry& each : entries) {
      expect(names.insert(each.name).second, "a tensor is listed twice");
      expect(each.offset == end - start, "its tensors do not follow each other");
      each.offset = end;
      end += padded(each.bytes());
      expect(end <= file_.size(), "it ends too soon");
    }
    expect(end == file_.size(), "its tensors do not fill it");
    return entries;
  }

 private:
  void expect(bool ok, const char* fault) const {
    if (!ok) reject("{} is not a GGUF file that can be read: {}", name_, fault);
  }

  std::string_view take(uint64_t count, size_t size = 1) {
    expect(count <= rest_.size() / size, "it ends too soon");
    const std::string_view taken = rest_.substr(0, count * size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <typename Number>
  Number number() {
    Number value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view text() { return take(number<uint64_t>()); }

  void skip_value() {
    auto tag = number<uint32_t>();
    uint64_t count = 1;
    if (tag == kArray) {
      tag = number<uint32_t>();
      count = number<uint64_t>();
    }
    expect(tag < std::size(kTagBytes) && tag != kArray, "a value has an unknown type");
    if (tag == kString) {
      for (; count > 0; --count) text();
    } else {
      take(count, kTagBytes[tag]);
    }
  }

  GgufEntry entry() {
    GgufEntry result{.name = std::string(text())};
    const auto dimensions = number<uint32_t>();
    expect(dimensions >= 1 && dimensions <= kMaxGgufDimensions, "a tensor needs 1 to 4 dimensions");
    result.sizes.resize(dimensions);
    uint64_t room = 2 * file_.size();  // No type takes less than half a byte for a weight.
    for (int64_t& size : result.sizes | std::views::reverse) {
      size = number<int64_t>();
      expect(size > 0 && static_cast<uint64_t>(size) <= room, "a tensor does not fit in it");
      room /= size;
    }
    const auto* type = std::ranges::find(kGgufTypes, number<uint32_t>(), &GgufType::id);
    expect(type != std::end(kGgufTypes), "a tensor has an unknown type");
    result.type = *type;
    expect(result.sizes.back() % type->block_weights == 0, "a row ends inside a block");
    result.offset = number<uint64_t>();
    return result;
  }

  std::string_view file_;
  std::string_view rest_;
  std::string name_;
};

}  // namespace

int64_t GgufEntry::bytes() const {
  int64_t count = row_bytes();
  for (size_t i = 0; i + 1 < sizes.size(); ++i) count *= sizes[i];
  return count;
}

std::string gguf_header(const GgufMetadata& metadata, const std::vector<GgufEntry>& entries) {
  std::string out(kGgufMagic);
  put(out, kVersion);
  put<uint64_t>(out, entries.size());
  put<uint64_t>(out, metadata.size());
  const auto put_tagged = [&]<typename Value>(const Value& value) {
    put(out, tag_of<Value>());
    put(out, value);
  };
  for (const auto& [key, value] : metadata) {
    put(out, key);
    std::visit(put_tagged, value);
  }
  uint64_t offset = 0;
  for (const GgufEntry& entry : entries) {
    put(out, entry.name);
    put<uint32_t>(out, entry.sizes.size());
    for (const int64_t size : entry.sizes | std::views::reverse) put(out, size);
    put(out, entry.type.id);
    put(out, offset);
    offset += padded(entry.bytes());
  }
  return out + gguf_padding(out.size());
}

std::string gguf_padding(size_t bytes) { return std::string(padded(bytes) - bytes, '\0'); }

std::vector<GgufEntry> parse_gguf(std::string_view bytes, const std::string& name) {
  return Parser(bytes, name).parse();
}

}  // namespace switchyard::formats
