#include "tracking/event_file.hpp"

#include <array>
#include <bit>

#include "checkpoint/formats/bytes.hpp"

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

}  // namespace accel::detail
