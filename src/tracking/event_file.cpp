#include "tracking/event_file.hpp"

#include <array>
#include <bit>

#include "formats/bytes.hpp"

namespace accel::detail {
namespace {

enum class Wire : std::uint8_t { Varint = 0, Fixed64 = 1, Counted = 2, Fixed32 = 5 };

constexpr auto castagnoli_table = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 8; ++bit) rest = (rest >> 1U) ^ ((rest & 1U) * 0x82f63b78U);
    table[byte] = rest;
  }
  return table;
}();

uint32_t masked_crc32c(std::string_view bytes) {
  uint32_t sum = ~0U;
  for (const char byte : bytes)
    sum = (sum >> 8U) ^ castagnoli_table[(sum ^ static_cast<uint8_t>(byte)) & 0xffU];
  return std::rotr(~sum, 15) + 0xa282ead8U;
}

uint64_t take_varint(ByteReader& reader) {
  uint64_t value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const auto byte = reader.number<uint8_t>();
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  throw Malformed("a number is too long");
}

std::string as_varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field_key(int number, Wire wire) {
  return as_varint((number * 8) + static_cast<int>(wire));
}

}  // namespace

std::string integer_field(int number, int64_t value) {
  return field_key(number, Wire::Varint) + as_varint(value);
}

std::string float_field(int number, float value) {
  return field_key(number, Wire::Fixed32) + little_endian(value);
}

std::string double_field(int number, double value) {
  return field_key(number, Wire::Fixed64) + little_endian(value);
}

std::string doubles_field(int number, std::span<const double> values) {
  return bytes_field(number, {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

std::string bytes_field(int number, std::string_view bytes) {
  return (field_key(number, Wire::Counted) + as_varint(bytes.size())).append(bytes);
}

std::string as_tfrecord(const std::string& message) {
  const std::string length = little_endian(uint64_t{message.size()});
  return length + little_endian(masked_crc32c(length)) + message +
         little_endian(masked_crc32c(message));
}

std::vector<ProtoField> proto_fields(std::string_view message) {
  std::vector<ProtoField> fields;
  for (ByteReader reader(message); !reader.rest().empty();) {
    const uint64_t key = take_varint(reader);
    ProtoField& field = fields.emplace_back(ProtoField{.number = key / 8});
    switch (static_cast<Wire>(key % 8)) {
      case Wire::Varint:
        field.integer = take_varint(reader);
        break;
      case Wire::Fixed64:
        field.integer = reader.number<uint64_t>();
        break;
      case Wire::Fixed32:
        field.integer = reader.number<uint32_t>();
        break;
      case Wire::Counted:
        field.bytes = reader.take(take_varint(reader));
        break;
      default:
        throw Malformed("a field has an unknown type");
    }
  }
  return fields;
}

void read_records(const Path& path, const std::function<void(std::string_view)>& take) {
  constexpr int64_t header_bytes = 12;
  constexpr int64_t checksum_bytes = 4;
  const InputFile file(path);
  for (int64_t offset = 0; file.size() - offset >= header_bytes + checksum_bytes;) {
    const std::string header = file.read(offset, header_bytes);
    offset += header_bytes;
    const auto length = ByteReader(header).number<int64_t>();
    if (length < 0 || length > file.size() - offset - checksum_bytes) return;
    const std::string body = file.read(offset, length + checksum_bytes);
    offset += std::ssize(body);
    ByteReader reader(body);
    const std::string_view record = reader.take(length);
    if (reader.number<uint32_t>() != masked_crc32c(record)) return;
    take(record);
  }
}

}  // namespace accel::detail
