#include "formats/pt2/archive.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "formats/limits.hpp"
#include "formats/pt2/graph_reader.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view save_anew = "Write it with torch.export.save, of PyTorch 2.9 or later";

int64_t size_of_record(const ZipRecord& record) {
  return record.inflated_bytes.value_or(record.bytes.size());
}

// Python writes these three without quotes, which is not JSON.
std::string quote_special_numbers(std::string_view text) {
  constexpr std::array<std::string_view, 3> words{"Infinity", "-Infinity", "NaN"};
  std::string quoted;
  quoted.reserve(text.size());
  bool in_string = false;
  while (!text.empty()) {
    const auto* const word = std::ranges::find_if(
        words, [&](std::string_view one) { return !in_string && text.starts_with(one); });
    const auto taken = word != words.end() ? *word : text.substr(0, text[0] == '\\' ? 2 : 1);
    in_string = in_string != (text[0] == '"');
    word != words.end() ? quoted.append(fmt::format("\"{}\"", taken)) : quoted.append(taken);
    text.remove_prefix(taken.size());
  }
  return quoted;
}

Shape fixed_sizes(const Json& meta, const char* key) {
  Shape sizes;
  for (const Json& size : member(meta, key, Json::value_t::array))
    sizes.push_back(count_in(size, "as_int"));
  return sizes;
}

}  // namespace

Pt2Archive::Pt2Archive(std::shared_ptr<const InputFile> file) : file_(std::move(file)) {
  require_no_lfs_pointer(*file_);
  if (!is_zip(*file_)) throw Malformed("it is no zip archive. {}", save_anew);
  std::vector<std::string> models;
  for (const auto& [path, record] : read_zip(*file_)) {
    const std::string name = path.substr(path.find('/') + 1);
    records_[name] = record;
    if (name.starts_with("models/") && name.ends_with(".json")) models.push_back(Path(name).stem());
  }
  if (!records_.contains("archive_format") || read_text("archive_format") != "pt2")
    throw Malformed("it holds no exported program. {}", save_anew);
  if (const auto version = read_text("archive_version"); version != "0") {
    throw Malformed("its archive has the version {}, and this accel reads only 0. Upgrade accel",
                    printable(version));
  }
  if (records_.contains("byteorder") && read_text("byteorder") != "little")
    throw Malformed("it is not little-endian");
  if (models.size() != 1)
    throw Malformed("it holds {} exported programs, and not one. {}", models.size(), save_anew);
  model_ = models[0];
}

const ZipRecord& Pt2Archive::find(const std::string& name) const {
  const auto found = records_.find(name);
  if (found == records_.end()) throw Malformed("it has no {}. {}", printable(name), save_anew);
  return found->second;
}

std::string Pt2Archive::read_text(const std::string& name) const {
  const ZipRecord& record = find(name);
  if (size_of_record(record) > file_limits::program_json.bytes) {
    throw Malformed("its {} is too large: the limit is {} bytes", printable(name),
                    file_limits::program_json.bytes);
  }
  return read_zip_record(*file_, record);
}

Json Pt2Archive::read_json(const std::string& name) const {
  return parse_json(quote_special_numbers(read_text(name)), file_limits::program_json);
}

void Pt2Archive::verify() const {
  for (const auto& [name, record] : records_) {
    uint32_t sum = 0;
    if (record.inflated_bytes) {
      read_zip_record(*file_, record);
    } else if (record.checksum != 0) {
      file_->scan(record.bytes.begin, record.bytes.size(),
                  [&](std::string_view bytes) { sum = checksum(bytes, sum); });
      if (sum != record.checksum)
        throw Malformed("its {} does not match its checksum", printable(name));
    }
  }
}

Json Pt2Archive::program() const { return read_json(fmt::format("models/{}.json", model_)); }

std::map<std::string, ArchivedTensor> Pt2Archive::tensors(std::string_view kind) const {
  const Json listing = read_json(fmt::format("data/{0}/{1}_{0}_config.json", kind, model_));
  std::map<std::string, ArchivedTensor> tensors;
  for (const auto& [name, entry] : member(listing, "config", Json::value_t::object).items()) {
    if (entry.at("use_pickle").get<bool>()) {
      throw Malformed(
          "its {} is a pickled object or tensor subclass, which only running code could rebuild. "
          "Export a model of plain tensors",
          printable(name));
    }
    const Json& meta = entry.at("tensor_meta");
    constexpr int64_t strided = 7;
    if (meta.at("layout") != strided) throw Malformed("its {} is not dense", printable(name));
    ArchivedTensor tensor{
        .record = fmt::format("data/{}/{}", kind, text_in(entry, "path_name")),
        .type = find_element_type(&ElementType::name, dtype_named_by(meta.at("dtype"))),
        .sizes = fixed_sizes(meta, "sizes"),
        .strides = fixed_sizes(meta, "strides"),
        .bytes = {},
        .is_parameter = entry.at("is_param").get<bool>(),
        .requires_grad = meta.at("requires_grad").get<bool>()};
    const StoredTensor geometry(*tensor.type, tensor.sizes, tensor.strides);
    const int64_t width = tensor.type->bits / 8;
    const int64_t first = geometry.elements > 0 ? count_in(meta.at("storage_offset"), "as_int") : 0;
    const int64_t stored = size_of_record(find(tensor.record)) / width;
    if (stored == 0 && geometry.elements > 0)
      throw Malformed("its {} has no values, as if exported on the meta device", printable(name));
    if (first > stored - geometry.span() ||
        geometry.bytes > file_limits::unpacked_bytes(file_->size()))
      throw Malformed("its {} is larger than the values that it holds", printable(name));
    tensor.bytes = {.begin = first * width, .end = (first + geometry.span()) * width};
    tensors.emplace(name, std::move(tensor));
  }
  return tensors;
}

void Pt2Archive::read(const std::string& record, int64_t offset, std::span<char> bytes) const {
  const ZipRecord& found = find(record);
  if (found.inflated_bytes) return DeflatedRecord(file_, found).read(offset, bytes);
  file_->read(found.bytes.begin + offset, bytes);
  const bool is_whole = std::ssize(bytes) == found.bytes.size();
  if (is_whole && found.checksum != 0 && checksum({bytes.data(), bytes.size()}) != found.checksum)
    throw Damage(fmt::format("{} has changed since it was opened", shown(file_->path())));
}

}  // namespace accel::detail
