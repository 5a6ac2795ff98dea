#include "checkpoint/formats/torch_file.hpp"

#include "base/text.hpp"
#include "checkpoint/formats/pickle.hpp"
#include "checkpoint/formats/zip.hpp"

namespace accel::detail {
namespace {

constexpr int64_t most_pickle_bytes = int64_t{256} << 20;

// In the old format the storages' places are known only after the pickle.
class TensorCollector {
 public:
  Datum operator()(const PickledTensor& pickled) {
    auto& tensor = tensors_[{pickled.storage.key, pickled.type, pickled.offset, pickled.shape,
                             pickled.strides}];
    if (!tensor)
      tensor = std::make_shared<StoredTensor>(*pickled.type, pickled.shape, pickled.strides);
    storage_types[pickled.storage.key] = pickled.storage.type;
    return tensor;
  }

  void place(const std::shared_ptr<const InputFile>& file,
             const std::map<std::string, Range>& storages) const {
    for (const auto& [view, tensor] : tensors_) {
      const auto storage = storages.find(std::get<0>(view));
      if (storage == storages.end()) {
        throw Malformed("it lacks the storage {}", printable(std::get<0>(view)));
      }
      if (tensor->span() == 0) continue;
      const int64_t width = tensor->type.bits / 8;
      const int64_t offset = std::get<2>(view);
      if (offset < 0 || offset > (storage->second.size() / width) - tensor->span()) {
        throw Malformed("a tensor lies outside its storage");
      }
      tensor->add({file, storage->second.begin + (offset * width), {.end = tensor->span()}});
    }
  }

  std::map<std::string, const ElementType*> storage_types;

 private:
  using View = std::tuple<std::string, const ElementType*, int64_t, Shape, Shape>;
  std::map<View, std::shared_ptr<StoredTensor>> tensors_;
};

Datum read_archive(const std::shared_ptr<const InputFile>& file) {
  std::map<std::string, Range> records;
  std::map<std::string, Range> storages;
  for (const auto& [path, record] : read_zip(*file)) {
    const std::string name = path.substr(path.find('/') + 1);
    records[name] = record.bytes;
    if (name.starts_with("data/")) storages[name.substr(name.find('/') + 1)] = record.bytes;
  }
  const auto read = [&](const std::string& name) {
    const auto found = records.find(name);
    if (found == records.end())
      throw Malformed("it has no {}, as a file from torch.save does", name);
    if (found->second.size() > most_pickle_bytes) throw Malformed("its {} is too large", name);
    return file->read(found->second.begin, found->second.size());
  };
  if (records.contains("byteorder") && read("byteorder") != "little") {
    throw Malformed("it is not little-endian");
  }
  const std::string pickled = read("data.pkl");
  ByteReader bytes(pickled);
  TensorCollector tensors;
  Datum datum = unpickle(bytes, std::ref(tensors));
  tensors.place(file, storages);
  return datum;
}

// Five pickles: a magic number, a version, a description of the machine, the data and the storages'
// keys. Then each storage, after its number of elements.
Datum read_old_format(const std::shared_ptr<const InputFile>& file) {
  constexpr std::string_view magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  if (file->read(0, std::min<int64_t>(file->size(), 32)).find(magic) == std::string::npos) {
    throw Malformed("it is not a file from Python's torch.save");
  }
  const std::string head = file->read(0, std::min(file->size(), most_pickle_bytes / 8));
  ByteReader bytes(head);
  TensorCollector tensors;
  unpickle(bytes, std::ref(tensors));
  unpickle(bytes, std::ref(tensors));
  if (unpickle(bytes, std::ref(tensors)).at("little_endian").integer() == 0) {
    throw Malformed("it is not little-endian");
  }
  Datum datum = unpickle(bytes, std::ref(tensors));
  const Datum keys = unpickle(bytes, std::ref(tensors));

  std::map<std::string, Range> storages;
  int64_t position = std::ssize(head) - std::ssize(bytes.rest());
  for (const Datum& key : keys.items()) {
    const auto type = tensors.storage_types.find(key.text());
    if (type == tensors.storage_types.end()) throw Malformed("it has a storage of an unknown type");
    const int64_t width = type->second->bits / 8;
    const auto elements = ByteReader(file->read(position, 8)).number<int64_t>();
    position += 8;
    if (elements < 0 || elements > (file->size() - position) / width) {
      throw Malformed("a storage lies outside the file, which may have been cut short");
    }
    storages[key.text()] = {.begin = position, .end = position + (elements * width)};
    position += elements * width;
  }
  tensors.place(file, storages);
  return datum;
}

}  // namespace

Datum read_torch_file(const std::shared_ptr<const InputFile>& file) {
  return reading(file->path(),
                 [&] { return is_zip(*file) ? read_archive(file) : read_old_format(file); });
}

void write_torch_file(const Datum& datum, const Sink& sink) {
  std::vector<const TensorBytes*> storages;
  const std::string pickled = pickle(datum, storages);
  if (std::ssize(pickled) > most_pickle_bytes) {
    fail("cannot store {} bytes of numbers and strings in one file. Put them in a tensor.",
         pickled.size());
  }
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
