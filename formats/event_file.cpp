#include "formats/event_file.h"

namespace switchyard::formats {
namespace {

template <typename T>
std::string little_endian(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

// A field of a message: its number, its wire type and its value.
std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) {
  return varint(number << 3 | 1) + little_endian(value);
}
std::string field(int number, float value) {
  return varint(number << 3 | 5) + little_endian(value);
}
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// CRC-32C, rotated and offset as TFRecords have it.
std::string checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78U : 0);
  }
  return little_endian((~crc >> 15 | ~crc << 17) + 0xA282EAD8U);
}

enum EventField : uint8_t { kWallTime = 1, kStep, kFileVersion, kSummary = 5, kSessionLog = 7 };

std::string event(double wall_time, int64_t step, EventField kind, const std::string& content) {
  const std::string message =
      field(kWallTime, wall_time) + field(kStep, step) + field(kind, content);
  const std::string length = little_endian<uint64_t>(message.size());
  return length + checksum(length) + message + checksum(message);
}

}  // namespace

std::string event_file_header(double wall_time) {
  constexpr int64_t kStarted = 1;
  return event(wall_time, 0, kFileVersion, "brain.Event:2") +
         event(wall_time, 0, kSessionLog, field(1, kStarted));
}

std::string scalar_event(double wall_time, int64_t step, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) summary += field(1, field(1, tag) + field(2, value));
  return event(wall_time, step, kSummary, summary);
}

}  // namespace switchyard::formats
