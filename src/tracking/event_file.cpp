#include "tracking/event_file.hpp"

#include <array>
#include <bit>

#include "formats/bytes.hpp"

namespace accel::detail {
namespace {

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

}  // namespace

void Proto::varint(uint64_t value) {
  for (; value >= 0x80; value >>= 7U) bytes_ += static_cast<char>(value | 0x80U);
  bytes_ += static_cast<char>(value);
}

void Proto::open(int field, Wire wire) { varint((field * 8) + static_cast<int>(wire)); }

Proto& Proto::integer(int field, int64_t value) {
  open(field, Wire::Varint);
  varint(value);
  return *this;
}

Proto& Proto::real32(int field, float value) {
  open(field, Wire::Fixed32);
  append_number<float>(bytes_, value);
  return *this;
}

Proto& Proto::real64(int field, double value) {
  open(field, Wire::Fixed64);
  append_number<double>(bytes_, value);
  return *this;
}

Proto& Proto::reals(int field, std::span<const double> values) {
  return text(field, {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

Proto& Proto::text(int field, std::string_view bytes) {
  open(field, Wire::Counted);
  varint(bytes.size());
  bytes_ += bytes;
  return *this;
}

std::string Proto::record() const {
  std::string framed;
  append_number<uint64_t>(framed, bytes_.size());
  append_number<uint32_t>(framed, masked_crc32c(framed));
  framed += bytes_;
  append_number<uint32_t>(framed, masked_crc32c(bytes_));
  return framed;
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
