// The layout is that of PKWARE's APPNOTE.TXT, section 4.3. The writer always uses the Zip64 fields,
// so that files over 4 GiB take no path of their own.
#include "checkpoint/formats/zip.hpp"

#include "base/text.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view local_header = "PK\x03\x04";
constexpr std::string_view descriptor = "PK\x07\x08";
constexpr std::string_view directory_header = "PK\x01\x02";
constexpr std::string_view zip64_end = "PK\x06\x06";
constexpr std::string_view zip64_locator = "PK\x06\x07";
constexpr std::string_view plain_end = "PK\x05\x06";

constexpr int64_t local_header_bytes = 30;
constexpr int64_t locator_bytes = 20;
constexpr int64_t zip64_end_bytes = 56;
constexpr int64_t plain_end_bytes = 22;

constexpr uint16_t zip64_version = 45;
constexpr uint16_t zip64_field = 1;
constexpr uint32_t see_zip64 = 0xffffffff;

template <typename... Numbers>
std::string packed(Numbers... numbers) {
  std::string bytes;
  (append_number<Numbers>(bytes, numbers), ...);
  return bytes;
}

// The version needed, the flags for a descriptor and UTF-8, no compression, and 1 January 1980.
std::string common_fields(uint32_t sum, const std::string& name) {
  return packed(zip64_version, uint16_t{0x0808}, uint16_t{0}, uint16_t{0}, uint16_t{0x21}, sum,
                see_zip64, see_zip64, static_cast<uint16_t>(name.size()));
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
  const bool is_compressed = entry.number<uint16_t>() != 0;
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
  if (is_encrypted || is_compressed || bytes != stored_bytes) {
    throw Malformed(
        "its record {} is compressed, as in a TorchScript file but not one from torch.save",
        printable(name));
  }

  const std::string header = read_within(file, offset, local_header_bytes);
  ByteReader local(header);
  expect(local, local_header);
  local.take(22);
  offset += local_header_bytes + local.number<uint16_t>();
  offset += local.number<uint16_t>();
  return {name, {.bytes = within(file, offset, bytes), .checksum = sum}};
}

}  // namespace

bool is_zip(const InputFile& file) {
  return file.size() >= std::ssize(local_header) &&
         file.read(0, local_header.size()) == local_header;
}

std::map<std::string, ZipRecord> read_zip(const InputFile& file) {
  constexpr int64_t most = 100'000'000;
  const Range place = find_directory(file);
  if (place.size() > most) throw Malformed("it announces a directory of {} bytes", place.size());
  const std::string directory = file.read(place.begin, place.size());
  std::map<std::string, ZipRecord> records;
  int64_t total = 0;
  for (ByteReader entries(directory); !entries.rest().empty();) {
    const auto [record, is_new] = records.insert(read_entry(file, entries));
    total += record->second.bytes.size();
    if (!is_new || total > file.size()) throw Malformed("its zip records overlap");
  }
  return records;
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
      packed(static_cast<uint16_t>(extra_bytes + padding)) + name +
      packed(zip64_field, uint16_t{16}, uint64_t{0}, uint64_t{0}, padding_field, padding) +
      std::string(padding, '\0'));

  const uint64_t begin = position_;
  uint32_t sum = 0;
  write([&](std::string_view bytes) {
    sum = checksum(bytes, sum);
    put(bytes);
  });
  const uint64_t bytes = position_ - begin;
  put(std::string(descriptor) + packed(sum, bytes, bytes));

  ++records_;
  directory_ += std::string(directory_header) + packed(zip64_version) + common_fields(sum, name) +
                packed(uint16_t{28}, uint16_t{0}, uint64_t{0}, see_zip64) + name +
                packed(zip64_field, uint16_t{24}, bytes, bytes, offset);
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
      packed(uint64_t{zip64_end_bytes - 12}, zip64_version, zip64_version, uint64_t{0}, records_,
             records_, bytes, offset) +
      std::string(zip64_locator) + packed(uint32_t{0}, offset + bytes, uint32_t{1}) +
      std::string(plain_end) + packed(uint32_t{0}, see_zip64, see_zip64, see_zip64, uint16_t{0}));
}

}  // namespace accel::detail
