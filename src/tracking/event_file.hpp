// The encodings of TensorBoard's event files: protocol buffers inside TFRecords. They are written
// by hand, since a second protobuf library in the process would clash with LibTorch's.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace accel::detail {

/// Each encodes one field of a protocol buffer. A message is the concatenation of its fields, and
/// is nested in another with `bytes_field`.
std::string integer_field(int number, int64_t value);
std::string float_field(int number, float value);
std::string double_field(int number, double value);
std::string doubles_field(int number, std::span<const double> values);
std::string bytes_field(int number, std::string_view bytes);

/// Frames a message as a TFRecord: its length and its bytes, each with a checksum.
std::string as_tfrecord(const std::string& message);

struct ProtoField {
  uint64_t number = 0;
  /// The value of a varint, or the bits of a fixed-width field.
  uint64_t integer = 0;
  /// The contents of a string or a nested message.
  std::string_view bytes{};
};

/// Splits a message into its fields. Throws `Malformed`.
std::vector<ProtoField> proto_fields(std::string_view message);

/// Passes on each TFRecord up to the first that is cut short or damaged, as TensorBoard does.
void read_records(const std::filesystem::path& path,
                  const std::function<void(std::string_view)>& take);

}  // namespace accel::detail
