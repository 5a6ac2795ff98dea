// Zip archives without compression, which is how `torch.save` writes them.
//
// LibTorch has a reader and a writer, but they hold each record whole in memory, and the `accel`
// command does without LibTorch.
#pragma once

#include <map>

#include "base/integers.hpp"
#include "checkpoint/formats/bytes.hpp"

namespace accel::detail {

struct ZipRecord {
  Range bytes;
  /// 0 if the writer computed none.
  uint32_t checksum = 0;
};

bool is_zip(const InputFile& file);

/// Reads no record's data. Throws `Malformed` unless all lie within the file, uncompressed.
std::map<std::string, ZipRecord> read_zip(const InputFile& file);

/// Never goes back, so it can write to a stream. Records begin at multiples of 64 bytes.
class ZipWriter {
 public:
  explicit ZipWriter(Sink sink) : sink_(std::move(sink)) {}

  void add(const std::string& name, const std::function<void(const Sink&)>& write);
  void add(const std::string& name, std::string_view bytes);
  void finish();

 private:
  void put(std::string_view bytes);

  Sink sink_;
  uint64_t position_ = 0;
  uint64_t records_ = 0;
  std::string directory_;
};

}  // namespace accel::detail
