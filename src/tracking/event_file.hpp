// The encodings of TensorBoard's event files. A second protobuf library in the process would clash
// with LibTorch's, and writing takes only these few rules.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace accel::detail {

/// A protocol buffer message that is being written. Each call adds the field of that number.
class Proto {
 public:
  Proto& integer(int field, int64_t value);
  Proto& real32(int field, float value);
  Proto& real64(int field, double value);
  Proto& reals(int field, std::span<const double> values);
  Proto& text(int field, std::string_view bytes);
  Proto& message(int field, const Proto& inner) { return text(field, inner.bytes_); }

  /// As a TFRecord: its length and its bytes, each with a checksum.
  [[nodiscard]] std::string record() const;

 private:
  enum class Wire : std::uint8_t { Varint = 0, Fixed64 = 1, Counted = 2, Fixed32 = 5 };
  void open(int field, Wire wire);
  void varint(uint64_t value);

  std::string bytes_;
};

}  // namespace accel::detail
