#include "formats/megatron.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace switchyard::formats {
namespace {

constexpr std::string_view kMagic("MMIDIDX\0\0", 9);
constexpr size_t kHeaderBytes = 34;
constexpr int64_t kEntriesPerAdvance = 1 << 18;

struct IdType {
  uint8_t code;
  int64_t width;
  bool is_signed;
};
// Codes 6 and 7 are floats.
constexpr IdType kIdTypes[] = {{1, 1, false}, {2, 1, true}, {3, 2, true},
                               {4, 4, true},  {5, 8, true}, {8, 2, false}};

template <typename T>
T load(std::string_view bytes, size_t at) {
  T value;
  std::memcpy(&value, bytes.data() + at, sizeof value);
  return value;
}

}  // namespace

MegatronIndex::MegatronIndex(std::string_view bytes, uint64_t bin_bytes, std::string name)
    : name_(std::move(name)) {
  require(bytes.starts_with(kMagic),
          "{} is not the index of a Megatron dataset in the mmap format, which starts with MMIDIDX",
          name_);
  require(bytes.size() >= kHeaderBytes, "{} is truncated inside its header", name_);
  const auto version = load<uint64_t>(bytes, 9);
  require(version == 1, "{} has version {}; only 1 is supported", name_, version);
  const auto code = load<uint8_t>(bytes, 17);
  const auto* type = std::ranges::find(kIdTypes, code, &IdType::code);
  require(type != std::end(kIdTypes), "{} has type code {}; token ids must be integers", name_,
          code);
  width_ = type->width;
  is_signed_ = type->is_signed;

  const auto sequences = load<uint64_t>(bytes, 18);
  const auto bounds = load<uint64_t>(bytes, 26);
  bytes.remove_prefix(kHeaderBytes);
  require(sequences <= bytes.size() / 12 && bounds <= (bytes.size() - 12 * sequences) / 8,
          "{} is truncated: it is too short for {} sequences and {} document bounds", name_,
          sequences, bounds);
  num_sequences_ = static_cast<int64_t>(sequences);
  num_bounds_ = static_cast<int64_t>(bounds);
  lengths_ = bytes.substr(0, 4 * sequences);
  offsets_ = bytes.substr(4 * sequences, 8 * sequences);
  bounds_ = bytes.substr(12 * sequences, 8 * bounds);
  modes_ = bytes.substr(12 * sequences + 8 * bounds);
  require(modes_.empty() || modes_.size() == sequences, "{} has {} bytes after its tables", name_,
          modes_.size());

  const int64_t last = num_sequences_ - 1;
  const uint64_t end =
      last < 0 ? 0
               : static_cast<uint64_t>(offset(last)) + static_cast<uint64_t>(length(last) * width_);
  require(end == bin_bytes && end % width_ == 0 && end <= INT64_MAX,
          "{} describes {} bytes of ids, but its .bin has {}; one is truncated, or they are not a "
          "pair",
          name_, end, bin_bytes);
  num_tokens_ = static_cast<int64_t>(bin_bytes) / width_;
}

void MegatronIndex::check(const std::function<void()>& advance) const {
  int64_t end = 0;
  for (int64_t i = 0; i < num_sequences_; ++i) {
    if (length(i) < 0 || length(i) > num_tokens_ - end / width_) {
      reject("{}: sequence {} has length {}, which does not fit the .bin", name_, i, length(i));
    }
    if (offset(i) != end) {
      reject("{}: sequence {} starts at byte {}, not at {}, where the one before ends", name_, i,
             offset(i), end);
    }
    if (!modes_.empty() && modes_[i] != 0) {
      reject("{}: sequence {} is not text; multimodal datasets are not supported", name_, i);
    }
    end += length(i) * width_;
    if (advance && (i + 1) % kEntriesPerAdvance == 0) advance();
  }
  require(num_bounds_ > 0 && first_sequence(0) == 0 &&
              first_sequence(num_bounds_ - 1) == num_sequences_,
          "{}: its documents do not run from sequence 0 to {}", name_, num_sequences_);
  for (int64_t i = 1; i < num_bounds_; ++i) {
    if (first_sequence(i) < first_sequence(i - 1)) {
      reject("{}: document {} ends before it starts", name_, i - 1);
    }
    if (advance && i % kEntriesPerAdvance == 0) advance();
  }
}

void MegatronIndex::visit_starts(int64_t first, int64_t last,
                                 const std::function<void(int64_t)>& visit) const {
  int64_t low = 0;
  for (int64_t high = num_bounds_; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (first_token(middle) < first) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  for (int64_t document = low; document < num_bounds_; ++document) {
    const int64_t start = first_token(document);
    if (start < first || start >= last) return;
    visit(start);
  }
}

int64_t MegatronIndex::length(int64_t sequence) const {
  return load<int32_t>(lengths_, 4 * sequence);
}

int64_t MegatronIndex::offset(int64_t sequence) const {
  return load<int64_t>(offsets_, 8 * sequence);
}

int64_t MegatronIndex::first_sequence(int64_t document) const {
  return load<int64_t>(bounds_, 8 * document);
}

int64_t MegatronIndex::first_token(int64_t document) const {
  const int64_t sequence = first_sequence(document);
  return sequence >= 0 && sequence < num_sequences_ ? offset(sequence) / width_ : num_tokens_;
}

}  // namespace switchyard::formats
