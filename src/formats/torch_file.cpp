#include "formats/torch_file.hpp"

#include "base/text.hpp"
#include "formats/pickle.hpp"
#include "formats/zip.hpp"

namespace accel::detail {
namespace {

struct Storage {
  /// In the file, or in `deflated` if that is set.
  Range bytes;
  std::shared_ptr<const DeflatedRecord> deflated{};
};

// In the old format the storages' places are known only after the pickle.
class TensorCollector {
 public:
  Datum operator()(const PickledTensor& pickled) {
    auto& tensor = tensors_[pickled];
    if (!tensor)
      tensor = std::make_shared<StoredTensor>(*pickled.type, pickled.shape, pickled.strides);
    return tensor;
  }

  void place(const std::shared_ptr<const InputFile>& file,
             const std::map<std::string, Storage>& storages) const {
    for (const auto& [pickled, tensor] : tensors_) {
      const StorageReference& reference = pickled.storage;
      const auto storage = storages.find(reference.key);
      if (storage == storages.end())
        throw Malformed("it lacks the storage {}", printable(reference.key));
      if (tensor->span() == 0) continue;
      Range bytes = storage->second.bytes;
      if (reference.view_size)
        bytes = narrow(bytes, *reference.type, reference.view_offset, *reference.view_size);
      bytes = narrow(bytes, tensor->type, pickled.offset, tensor->span());
      tensor->add({file, bytes.begin, {.end = tensor->span()}, storage->second.deflated});
    }
  }

 private:
  static Range narrow(Range bytes, const ElementType& type, int64_t offset, int64_t count) {
    const int64_t width = type.bits / 8;
    if (width == 0 || offset < 0 || count < 0 || offset > (bytes.size() / width) - count)
      throw Malformed("a tensor lies outside its storage");
    return {.begin = bytes.begin + (offset * width),
            .end = bytes.begin + ((offset + count) * width)};
  }

  std::map<PickledTensor, std::shared_ptr<StoredTensor>> tensors_;
};

Datum read_zip_format(const std::shared_ptr<const InputFile>& file, int64_t most_values) {
  // By their names below the archive's one folder.
  std::map<std::string, ZipRecord> records;
  for (const auto& [path, record] : read_zip(*file))
    records[path.substr(path.find('/') + 1)] = record;
  const int64_t most_bytes =
      std::min(file_limits::pickle_bytes, file_limits::pickle_compression * file->size());
  int64_t bytes_read = 0;
  const auto read_record = [&](const std::string& name) {
    if (!records.contains(name))
      throw Malformed("it has no {}, as a file from torch.save does", name);
    const ZipRecord& record = records.at(name);
    bytes_read += record.inflated_bytes.value_or(record.bytes.size());
    if (bytes_read <= most_bytes) return read_zip_record(*file, record);
    throw Malformed("its {} is too large: the limit for this file is {} bytes", printable(name),
                    most_bytes);
  };
  if (records.contains("byteorder") && read_record("byteorder") != "little")
    throw Malformed("it is not little-endian");
  ScriptClasses classes;
  std::map<std::string, Storage> storages;
  for (const auto& [name, record] : records) {
    const std::string inner = name.substr(name.find('/') + 1);
    if (name.starts_with("code/") && name.ends_with(".py")) classes.add(inner, read_record(name));
    if (!name.starts_with("data/")) continue;
    storages[inner] = record.inflated_bytes
                          ? Storage{.bytes = {.end = *record.inflated_bytes},
                                    .deflated = std::make_shared<DeflatedRecord>(file, record)}
                          : Storage{.bytes = record.bytes};
  }
  const std::string pickled = read_record("data.pkl");
  ByteReader bytes(pickled);
  TensorCollector tensors;
  Datum datum = unpickle(
      bytes, {.make_tensor = std::ref(tensors), .classes = &classes, .most_values = most_values});
  tensors.place(file, storages);
  return datum;
}

// Five pickles: a magic number, a version, a description of the machine, the data and the storages'
// keys. Then each storage, after its number of elements.
Datum read_old_format(const std::shared_ptr<const InputFile>& file, int64_t most_values) {
  constexpr std::string_view magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  if (file->read(0, std::min<int64_t>(file->size(), 32)).find(magic) == std::string::npos) {
    require_no_lfs_pointer(*file);
    throw Malformed("it is not a file from Python's torch.save or LibTorch's torch::save");
  }
  const std::string head = file->read(0, std::min(file->size(), file_limits::pickle_bytes / 8));
  ByteReader bytes(head);
  TensorCollector tensors;
  std::map<std::string_view, const ElementType*> types;
  const auto note_type = [&](std::string_view key, const ElementType* type) {
    constexpr size_t longest = 100;  // A key is an address, in decimal.
    if (key.size() <= longest && type != nullptr && type->bits >= 8) types[key] = type;
  };
  const PickleOptions options{
      .make_tensor = std::ref(tensors), .on_storage = note_type, .most_values = most_values};
  unpickle(bytes, options);
  unpickle(bytes, options);
  if (unpickle(bytes, options).at("little_endian").integer() == 0) {
    throw Malformed("it is not little-endian");
  }
  Datum datum = unpickle(bytes, options);
  const Datum keys = unpickle(bytes, options);

  std::map<std::string, Storage> storages;
  int64_t position = std::ssize(head) - std::ssize(bytes.rest());
  for (const Datum& key : keys.items()) {
    const auto type = types.find(key.text());
    if (type == types.end()) throw Malformed("it has a storage of an unknown type");
    const int64_t width = type->second->bits / 8;
    const auto elements = ByteReader(file->read(position, 8)).number<int64_t>();
    position += 8;
    if (elements < 0 || elements > (file->size() - position) / width) {
      throw Malformed("a storage lies outside the file, which may have been cut short");
    }
    storages[key.text()].bytes = {.begin = position, .end = position + (elements * width)};
    position += elements * width;
  }
  tensors.place(file, storages);
  return datum;
}

}  // namespace

Datum read_torch_file(const std::shared_ptr<const InputFile>& file, int64_t most_values) {
  return reading(file->path(), [&] {
    return is_zip(*file) ? read_zip_format(file, most_values) : read_old_format(file, most_values);
  });
}

void write_torch_file(const Datum& datum, const Sink& sink, int64_t most_values) {
  std::vector<const TensorBytes*> storages;
  const std::string pickled = pickle(datum, storages, most_values);
  ZipWriter zip(sink);
  zip.add("archive/data.pkl", pickled);
  zip.add("archive/byteorder", "little");
  for (size_t key = 0; key < storages.size(); ++key) {
    zip.add(fmt::format("archive/data/{}", key),
            [&](const Sink& data) { storages[key]->stream(data); });
  }
  zip.add("archive/version", "3\n");
  zip.finish();
}

}  // namespace accel::detail
