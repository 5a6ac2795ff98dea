// The layout is that of PKWARE's APPNOTE.TXT, section 4.3. The writer always uses the Zip64 fields,
// so that files over 4 GiB take no path of their own.
#include "formats/zip.hpp"

#include <libdeflate.h>

#include <mutex>

#include "base/text.hpp"
#include "formats/limits.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view local_header = "PK\x03\x04";
constexpr std::string_view data_descriptor = "PK\x07\x08";
constexpr std::string_view directory_header = "PK\x01\x02";
constexpr std::string_view zip64_end = "PK\x06\x06";
constexpr std::string_view zip64_locator = "PK\x06\x07";
constexpr std::string_view plain_end = "PK\x05\x06";

constexpr int64_t local_header_bytes = 30;
constexpr int64_t locator_bytes = 20;
constexpr int64_t zip64_end_bytes = 56;
constexpr int64_t plain_end_bytes = 22;

constexpr uint16_t deflate_method = 8;
constexpr uint16_t zip64_version = 45;
constexpr uint16_t zip64_field = 1;
constexpr uint32_t see_zip64 = 0xffffffff;

// The version needed, the flags for a descriptor and UTF-8, no compression, and 1 January 1980.
std::string common_fields(uint32_t sum, const std::string& name) {
  return little_endian(zip64_version, uint16_t{0x0808}, uint16_t{0}, uint16_t{0}, uint16_t{0x21},
                       sum, see_zip64, see_zip64, static_cast<uint16_t>(name.size()));
}

void expect(ByteReader& bytes, std::string_view signature) {
  if (bytes.take(signature.size()) != signature) throw Malformed("its zip structure is broken");
}

Range within(const InputFile& file, uint64_t offset, uint64_t count) {
  const auto size = static_cast<uint64_t>(file.size());
  if (offset > size || count > size - offset) throw Malformed("a zip record lies outside the file");
  return {.begin = static_cast<int64_t>(offset), .end = static_cast<int64_t>(offset + count)};
}

std::string read_within(const InputFile& file, uint64_t offset, uint64_t count) {
  const Range range = within(file, offset, count);
  return file.read(range.begin, range.size());
}

Range find_directory(const InputFile& file) {
  constexpr int64_t longest_comment = 0xffff;
  const int64_t length = std::min(file.size(), longest_comment + plain_end_bytes + locator_bytes);
  const std::string tail = file.read(file.size() - length, length);
  const size_t found = length < plain_end_bytes ? std::string::npos
                                                : tail.rfind(plain_end, length - plain_end_bytes);
  if (found == std::string::npos)
    throw Malformed("it has no zip directory, so it may have been cut short");
  ByteReader locator(std::string_view(tail).substr(found - std::min<size_t>(found, locator_bytes)));
  if (found < locator_bytes || locator.take(4) != zip64_locator) {
    ByteReader end(std::string_view(tail).substr(found + 12));
    const auto bytes = end.number<uint32_t>();
    return within(file, end.number<uint32_t>(), bytes);
  }
  locator.take(4);
  const std::string record = read_within(file, locator.number<uint64_t>(), zip64_end_bytes);
  ByteReader end(record);
  expect(end, zip64_end);
  end.take(36);
  const auto bytes = end.number<uint64_t>();
  return within(file, end.number<uint64_t>(), bytes);
}

void widen(ByteReader extras, std::initializer_list<uint64_t*> numbers) {
  while (extras.rest().size() >= 4) {
    const auto id = extras.number<uint16_t>();
    ByteReader field(extras.take(extras.number<uint16_t>()));
    for (uint64_t* number : numbers) {
      if (id == zip64_field && *number == see_zip64) *number = field.number<uint64_t>();
    }
  }
}

std::pair<std::string, ZipRecord> read_entry(const InputFile& file, ByteReader& entry) {
  expect(entry, directory_header);
  entry.take(4);
  const bool is_encrypted = (entry.number<uint16_t>() & 1U) != 0;
  const auto method = entry.number<uint16_t>();
  entry.take(4);
  const auto sum = entry.number<uint32_t>();
  uint64_t stored_bytes = entry.number<uint32_t>();
  uint64_t bytes = entry.number<uint32_t>();
  const auto name_bytes = entry.number<uint16_t>();
  const auto extra_bytes = entry.number<uint16_t>();
  const auto comment_bytes = entry.number<uint16_t>();
  entry.take(8);
  uint64_t offset = entry.number<uint32_t>();
  const std::string name(entry.take(name_bytes));
  widen(ByteReader(entry.take(extra_bytes)), {&bytes, &stored_bytes, &offset});
  entry.take(comment_bytes);
  if (is_encrypted || (method != 0 && method != deflate_method)) {
    throw Malformed("its record {} is encrypted, or compressed otherwise than by deflate",
                    printable(name));
  }
  if (method == 0 ? bytes != stored_bytes : !std::in_range<int64_t>(bytes))
    throw Malformed("its zip structure is broken");

  const std::string header = read_within(file, offset, local_header_bytes);
  ByteReader local(header);
  expect(local, local_header);
  local.take(22);
  offset += local_header_bytes + local.number<uint16_t>();
  offset += local.number<uint16_t>();
  ZipRecord record{.bytes = within(file, offset, stored_bytes), .checksum = sum};
  if (method != 0) record.inflated_bytes = static_cast<int64_t>(bytes);
  return {name, record};
}

}  // namespace

bool is_zip(const InputFile& file) {
  return file.size() >= std::ssize(local_header) &&
         file.read(0, local_header.size()) == local_header;
}

std::map<std::string, ZipRecord> read_zip(const InputFile& file) {
  const Range place = find_directory(file);
  if (place.size() > file_limits::zip_directory_bytes) {
    throw Malformed("it announces a directory of {} bytes: the limit is {}", place.size(),
                    file_limits::zip_directory_bytes);
  }
  const std::string directory = file.read(place.begin, place.size());
  std::map<std::string, ZipRecord> records;
  int64_t total = 0;
  int64_t room = file_limits::unpacked_bytes(file.size());
  for (ByteReader entries(directory); !entries.rest().empty();) {
    const auto [record, is_new] = records.insert(read_entry(file, entries));
    total += record->second.bytes.size();
    if (!is_new || total > file.size()) throw Malformed("its zip records overlap");
    room -= record->second.inflated_bytes.value_or(0);
    if (room >= 0) continue;
    throw Malformed(
        "it inflates to more than {} bytes, the limit for its size. Save it without compression",
        file_limits::unpacked_bytes(file.size()));
  }
  return records;
}

std::string read_zip_record(const InputFile& file, const ZipRecord& record) {
  std::string stored = file.read(record.bytes.begin, record.bytes.size());
  if (!record.inflated_bytes) return stored;
  constexpr int64_t best_ratio = 1032;  // Of the deflate format.
  if (*record.inflated_bytes <= best_ratio * record.bytes.size()) {
    const std::unique_ptr<libdeflate_decompressor, void (*)(libdeflate_decompressor*)> inflater(
        libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
    if (!inflater) throw std::bad_alloc();
    std::string bytes(*record.inflated_bytes, '\0');
    const auto result = libdeflate_deflate_decompress(inflater.get(), stored.data(), stored.size(),
                                                      bytes.data(), bytes.size(), nullptr);
    if (result == LIBDEFLATE_SUCCESS &&
        (record.checksum == 0 || checksum(bytes) == record.checksum))
      return bytes;
  }
  throw Damage(fmt::format("{} is damaged: its bytes {} to {} do not inflate to what was saved",
                           shown(file.path()), record.bytes.begin, record.bytes.end));
}

struct DeflatedRecord::Cache {
  std::mutex mutex;
  std::weak_ptr<const InputFile> file;
  Range place;
  std::string bytes;
};

DeflatedRecord::DeflatedRecord(std::shared_ptr<const InputFile> file, ZipRecord record)
    : file_(std::move(file)), record_(record) {
  thread_local std::weak_ptr<Cache> shared;
  cache_ = shared.lock();
  if (!cache_) shared = cache_ = std::make_shared<Cache>();
}

void DeflatedRecord::read(int64_t offset, std::span<char> bytes) const {
  const std::scoped_lock lock(cache_->mutex);
  if (cache_->file.lock() != file_ || cache_->place != record_.bytes ||
      std::ssize(cache_->bytes) != size()) {
    cache_->file.reset();
    std::string().swap(cache_->bytes);
    cache_->bytes = read_zip_record(*file_, record_);
    cache_->file = file_;
    cache_->place = record_.bytes;
  }
  cache_->bytes.copy(bytes.data(), bytes.size(), offset);
}

void ZipWriter::put(std::string_view bytes) {
  if (sink_) sink_(bytes);
  position_ += bytes.size();
}

void ZipWriter::add(const std::string& name, const std::function<void(const Sink&)>& write) {
  if (!sink_) return write(nullptr);
  constexpr uint16_t padding_field = 0x4246;
  constexpr size_t extra_bytes = 20 + 4;
  const uint64_t offset = position_;
  const auto padding =
      static_cast<uint16_t>(-(offset + local_header_bytes + name.size() + extra_bytes) % 64);
  put(std::string(local_header) + common_fields(0, name) +
      little_endian(static_cast<uint16_t>(extra_bytes + padding)) + name +
      little_endian(zip64_field, uint16_t{16}, uint64_t{0}, uint64_t{0}, padding_field, padding) +
      std::string(padding, '\0'));

  const uint64_t begin = position_;
  uint32_t sum = 0;
  write([&](std::string_view bytes) {
    sum = checksum(bytes, sum);
    put(bytes);
  });
  const uint64_t bytes = position_ - begin;
  put(std::string(data_descriptor) + little_endian(sum, bytes, bytes));

  ++records_;
  directory_ += std::string(directory_header) + little_endian(zip64_version) +
                common_fields(sum, name) +
                little_endian(uint16_t{28}, uint16_t{0}, uint64_t{0}, see_zip64) + name +
                little_endian(zip64_field, uint16_t{24}, bytes, bytes, offset);
}

void ZipWriter::add(const std::string& name, std::string_view bytes) {
  add(name, [&](const Sink& sink) {
    if (sink) sink(bytes);
  });
}

void ZipWriter::finish() {
  const uint64_t offset = position_;
  const uint64_t bytes = directory_.size();
  put(directory_ + std::string(zip64_end) +
      little_endian(uint64_t{zip64_end_bytes - 12}, zip64_version, zip64_version, uint64_t{0},
                    records_, records_, bytes, offset) +
      std::string(zip64_locator) + little_endian(uint32_t{0}, offset + bytes, uint32_t{1}) +
      std::string(plain_end) +
      little_endian(uint32_t{0}, see_zip64, see_zip64, see_zip64, uint16_t{0}));
}

}  // namespace accel::detail
