#include "formats/safetensors.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"
#include "formats/json.hpp"

namespace accel::detail {
namespace {

constexpr int64_t header_offset = 8;
constexpr const char* metadata_key = "__metadata__";
// Stands for a tensor named `__metadata__`. No module's tensor has a name that ends with a dot.
constexpr const char* escaped_metadata_key = "__metadata__.";
constexpr const char* format_key = "format";
constexpr const char* parts_key = "accel.parts";

// The metadata has another use for these names, so a tied tensor is stored again under them.
bool can_be_alias(const std::string& name) { return name != format_key && name != parts_key; }

struct Entry {
  std::shared_ptr<StoredTensor> tensor;
  Range bytes;
};

struct Header {
  std::map<std::string, Entry> entries;
  Json metadata = Json::object();
};

const ElementType& known(std::string_view ElementType::* field, const std::string& name) {
  const auto* type = find_element_type(field, name);
  if (type == nullptr) throw Malformed("the dtype {} is unknown", printable(name));
  return *type;
}

Entry read_entry(const Json& json, const std::shared_ptr<const InputFile>& file,
                 int64_t data_begin) {
  const Shape shape = counts_in(json, "shape");
  const auto tensor = std::make_shared<StoredTensor>(
      known(&ElementType::in_safetensors, text_in(json, "dtype")), shape, row_major(shape));
  const auto offsets = counts_in(json, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > file->size() - data_begin) {
    throw Malformed("its offsets lie outside the file, which may have been cut short");
  }
  const Range bytes{.begin = data_begin + offsets[0], .end = data_begin + offsets[1]};
  if (bytes.size() != tensor->bytes) throw Malformed("its shape does not fit its bytes");
  tensor->add({file, bytes.begin, {.end = tensor->elements}});
  return {tensor, bytes};
}

void require_filled(const Header& header, Range data) {
  std::vector<std::pair<int64_t, int64_t>> places;
  places.reserve(header.entries.size() + 1);
  for (const auto& [name, entry] : header.entries)
    places.emplace_back(entry.bytes.begin, entry.bytes.end);
  places.emplace_back(data.end, data.end);
  std::ranges::sort(places);
  for (const auto& [begin, end] : places) {
    if (std::exchange(data.begin, end) != begin)
      throw Malformed("its tensors overlap or leave gaps");
  }
}

Header read_header(const std::shared_ptr<const InputFile>& file) {
  const auto length = ByteReader(file->read(0, header_offset)).number<uint64_t>();
  const Json json = parse_json(read_json_text(*file, header_offset, length));
  const Range data{.begin = header_offset + static_cast<int64_t>(length), .end = file->size()};
  Header header;
  for (const auto& item : json.items()) {
    try {
      if (item.key() != metadata_key) {
        const std::string name = item.key() == escaped_metadata_key ? metadata_key : item.key();
        header.entries[name] = read_entry(item.value(), file, data.begin);
        header.entries[name].tensor->entry_name = name;
      } else if (item.value().is_object()) {
        header.metadata = item.value();
      }
    } catch (const Malformed& error) {
      throw Malformed("at {}, {}", printable(item.key()), error.what());
    }
  }
  require_filled(header, data);
  return header;
}

void add_aliases(StoredTensors& tensors, const Header& header) {
  for (const auto& item : header.metadata.items()) {
    if (!can_be_alias(item.key()) || !item.value().is_string()) continue;
    const auto& name = item.value().get_ref<const std::string&>();
    if (header.entries.contains(name)) tensors.try_emplace(item.key(), tensors.at(name));
  }
}

// A type that the format lacks goes as bytes.
void write(NamedBytes tensors, Json metadata, const Sink& sink) {
  // The widest elements come first, so that all are aligned when the file is mapped.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& entry) { return entry.second->type.bits; });
  Json header = Json::object();
  std::unordered_map<const TensorBytes*, std::string> first_names;
  std::vector<const TensorBytes*> order;
  int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto [first, is_new] = first_names.try_emplace(tensor.get(), name);
    if (!is_new && can_be_alias(name)) {
      metadata[name] = first->second;
      continue;
    }
    const bool is_known = !tensor->type.in_safetensors.empty();
    header[name == metadata_key ? escaped_metadata_key : name] = {
        {"dtype", is_known ? tensor->type.in_safetensors : "U8"},
        {"shape", is_known ? tensor->shape : Shape{tensor->bytes}},
        {"data_offsets", {offset, offset + tensor->bytes}}};
    offset += tensor->bytes;
    order.push_back(tensor.get());
  }
  metadata[format_key] = "pt";
  header[metadata_key] = std::move(metadata);
  std::string text = render_json(header);
  text.resize(round_up(std::ssize(text), header_offset), ' ');
  try {
    require_json_limits(text);
  } catch (const Malformed& error) {
    fail(
        "cannot store {} tensors in one file, which could not be loaded: {}. Use save_model() with "
        "a smaller max_shard_size.",
        order.size(), error.what());
  }
  if (sink) sink(little_endian(uint64_t{text.size()}) + text);
  for (const TensorBytes* tensor : order) tensor->stream(sink);
}

void add_parts(std::map<std::string, std::shared_ptr<StoredTensor>>& wholes, const Header& header,
               const std::shared_ptr<const InputFile>& file) {
  const Json parts = parse_json(text_in(header.metadata, parts_key));
  for (const auto& [name, entry] : header.entries) {
    const Json& part = member(parts, name.c_str(), Json::value_t::object);
    const auto described =
        std::make_shared<StoredTensor>(known(&ElementType::name, text_in(part, "dtype")),
                                       counts_in(part, "shape"), counts_in(part, "strides"));
    StoredTensor& whole = *wholes.try_emplace(name, described).first->second;
    whole.entry_name = name;
    const int64_t begin = count_in(part, "begin");
    const int64_t width = whole.type.bits / 8;
    if (&whole.type != &described->type || whole.shape != described->shape ||
        whole.strides() != described->strides() || whole.span() != whole.elements ||
        begin > whole.elements || width == 0 || entry.bytes.size() % width != 0) {
      throw Malformed("its part of {} does not fit the whole", printable(name));
    }
    const Json one{{"begin", static_cast<uint64_t>(begin)},
                   {"count", static_cast<uint64_t>(entry.bytes.size() / width)}};
    Range left = entry.bytes;
    for (const Json& run :
         part.contains("runs") ? member(part, "runs", Json::value_t::array) : Json::array({one})) {
      const int64_t first = count_in(run, "begin");
      const int64_t count = count_in(run, "count");
      if (first > whole.elements || count > left.size() / width)
        throw Malformed("the runs of {} do not fit", printable(name));
      whole.add({file, left.begin, {first, first + count}});
      left.begin += count * width;
    }
  }
}

}  // namespace

StoredTensors read_safetensors(const std::shared_ptr<const InputFile>& file) {
  const Header header = reading(file->path(), [&] { return read_header(file); });
  StoredTensors tensors;
  for (const auto& [name, entry] : header.entries) tensors[name] = entry.tensor;
  add_aliases(tensors, header);
  return tensors;
}

void require_safetensors_types(const NamedBytes& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor->type.in_safetensors.empty()) continue;
    fail("safetensors cannot hold {}, which is {}. Set safe_serialization to false.", name,
         tensor->describe());
  }
}

void write_safetensors(const NamedBytes& tensors, const Sink& sink) {
  require_safetensors_types(tensors);
  write(tensors, Json::object(), sink);
}

void write_parts(std::span<const TensorPart> parts, const Sink& sink) {
  NamedBytes tensors;
  Json described = Json::object();
  for (const TensorPart& part : parts) {
    Json layout{{"dtype", part.values->type.name},
                {"shape", part.shape},
                {"strides", part.strides},
                {"begin", part.runs.empty() ? 0 : part.runs[0].begin}};
    for (const Range run : part.runs) {
      if (part.runs.size() > 1)
        layout["runs"].push_back({{"begin", run.begin}, {"count", run.size()}});
    }
    for (const std::string& name : part.names) {
      tensors.emplace_back(name, part.values);
      if (name == part.names.front() || !can_be_alias(name)) described[name] = layout;
    }
  }
  write(std::move(tensors), {{parts_key, render_json(described)}}, sink);
}

StoredTensors read_parts(std::span<const std::shared_ptr<const InputFile>> files) {
  std::map<std::string, std::shared_ptr<StoredTensor>> wholes;
  StoredTensors tensors;
  for (const auto& file : files) {
    reading(file->path(), [&] {
      const Header header = read_header(file);
      add_parts(wholes, header, file);
      for (const auto& [name, entry] : header.entries) tensors[name] = wholes.at(name);
      add_aliases(tensors, header);
    });
  }
  return tensors;
}

}  // namespace accel::detail
