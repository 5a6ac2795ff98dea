// Zip archives. `torch.save` compresses nothing, but TorchScript and tools that repack a file do.
//
// LibTorch has a reader and a writer, but they hold each record whole in memory, and the `accel`
// command does without LibTorch.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "base/integers.hpp"
#include "formats/bytes.hpp"

namespace accel::detail {

struct ZipRecord {
  /// Where the record's data lie in the file.
  Range bytes;
  /// The CRC-32 of the inflated contents, or 0 if the writer computed none.
  uint32_t checksum = 0;
  /// Set if the record is compressed.
  std::optional<int64_t> inflated_bytes{};
};

bool is_zip(const InputFile& file);

/// Reads the archive's directory. Throws `Malformed` unless all records lie within the file, are
/// stored or deflated, and together stay within `file_limits::unpacked_bytes`.
std::map<std::string, ZipRecord> read_zip(const InputFile& file);

/// A record's contents. Throws `Damage` if it is compressed and does not match its checksum.
std::string read_zip_record(const InputFile& file, const ZipRecord& record);

/// A compressed record, which can be inflated only as a whole. All of them share a cache that holds
/// the one last read, so memory is needed for one record and not for a model.
class DeflatedRecord {
 public:
  DeflatedRecord(std::shared_ptr<const InputFile> file, ZipRecord record);

  [[nodiscard]] int64_t size() const { return record_.inflated_bytes.value_or(0); }
  /// The bytes must lie within `size()`. Throws `Damage`.
  void read(int64_t offset, std::span<char> bytes) const;

 private:
  struct Cache;

  std::shared_ptr<const InputFile> file_;
  ZipRecord record_;
  std::shared_ptr<Cache> cache_;
};

/// Writes an uncompressed archive without seeking. Records begin at multiples of 64 bytes.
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
