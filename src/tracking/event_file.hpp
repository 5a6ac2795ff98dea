// The encodings of TensorBoard's event files. A second protobuf library in the process would clash
// with LibTorch's, and they take only these few rules.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace accel::detail {

enum class Wire : std::uint8_t { Varint = 0, Fixed64 = 1, Counted = 2, Fixed32 = 5 };

/// A protocol buffer message that is being written. Each call adds the field of that number.
class Proto {
 public:
  Proto& integer(int field, int64_t value);
  Proto& real32(int field, float value);
  Proto& real64(int field, double value);
  Proto& reals(int field, std::span<const double> values);
  Proto& text(int field, std::string_view bytes);
  Proto& message(int field, const Proto& inner) { return text(field, inner.bytes_); }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }
  /// As a TFRecord: its length and its bytes, each with a checksum.
  [[nodiscard]] std::string record() const;

 private:
  void open(int field, Wire wire);
  void varint(uint64_t value);

  std::string bytes_;
};

struct ProtoField {
  uint64_t number = 0;
  /// Of a varint, or the bits of a fixed-width field.
  uint64_t integer = 0;
  /// Of a text or a message.
  std::string_view bytes{};
};

/// Throws `Malformed` if the message is.
std::vector<ProtoField> proto_fields(std::string_view message);

/// Passes on each TFRecord up to the first that is cut short or damaged, as TensorBoard does.
void read_records(const std::filesystem::path& path,
                  const std::function<void(std::string_view)>& take);

}  // namespace accel::detail
