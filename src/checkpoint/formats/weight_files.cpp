#include "checkpoint/formats/weight_files.hpp"

#include <accel/constants.hpp>

#include <regex>
#include <unordered_map>

#include "base/text.hpp"
#include "checkpoint/formats/json.hpp"
#include "checkpoint/formats/safetensors.hpp"
#include "checkpoint/formats/torch_file.hpp"
#include "checkpoint/formats/zip.hpp"

namespace accel::detail {
namespace {

std::string with_suffix(Serialization serialization, std::string_view suffix) {
  const bool is_safe = serialization == Serialization::Safetensors;
  return fmt::format(fmt::runtime(is_safe ? SAFE_WEIGHTS_PATTERN_NAME : WEIGHTS_PATTERN_NAME),
                     fmt::arg("suffix", suffix));
}

std::string_view index_name(Serialization serialization) {
  return serialization == Serialization::Safetensors ? SAFE_WEIGHTS_INDEX_NAME : WEIGHTS_INDEX_NAME;
}

StoredTensors read_one(const std::shared_ptr<const InputFile>& file) {
  // Files in a download cache, say, have no extension.
  const bool looks_safe = !is_zip(*file) && file->size() > 8 && file->read(8, 1) == "{";
  if (looks_safe || file->path().extension() == ".safetensors") return read_safetensors(file);
  return reading(file->path(), [&] { return tensors_in(read_torch_file(file)); });
}

}  // namespace

StoredTensors read_index(const InputFile& file,
                         const std::function<StoredTensors(const std::string&)>& read_file) {
  const Json index = parse_json(read_json_text(file, 0, file.size()));
  const Json& weight_map = member(index, "weight_map", Json::value_t::object);
  std::map<std::string, StoredTensors> files;
  StoredTensors tensors;
  for (const auto& item : weight_map.items()) {
    const std::string name = text_in(weight_map, item.key().c_str());
    // Links are followed, since Hugging Face's cache consists of them.
    if (!stays_inside(name)) throw Malformed("it names {}, outside its folder", printable(name));
    const auto [entry, is_new] = files.try_emplace(name);
    if (is_new) entry->second = read_file(name);
    if (!entry->second.contains(item.key())) {
      throw Malformed("it places {} in {}, which lacks it", printable(item.key()), printable(name));
    }
    tensors[item.key()] = entry->second.at(item.key());
  }
  // An index does not list aliases.
  for (const auto& [name, contents] : files) tensors.insert(contents.begin(), contents.end());
  return tensors;
}

std::vector<size_t> plan_split(std::span<const int64_t> bytes, int64_t limit) {
  std::vector<size_t> ends;
  int64_t filled = 0;
  for (size_t index = 0; index < bytes.size(); ++index) {
    if (filled > 0 && bytes[index] > limit - filled) {
      ends.push_back(index);
      filled = 0;
    }
    filled += bytes[index];
  }
  ends.push_back(bytes.size());
  return ends;
}

Datum dict_of(const NamedBytes& tensors) {
  Datum dict = Datum::dict();
  for (const auto& [name, tensor] : tensors) dict.add(name, tensor);
  return dict;
}

StoredTensors tensors_in(const Datum& dict) {
  StoredTensors tensors;
  for (size_t index = 0; index < dict.keys().size(); ++index) {
    const std::string& name = dict.keys()[index].text();
    const Datum& value = dict.items()[index];
    if (value.kind() != Datum::Kind::Tensor) {
      throw Malformed("it is not a state dict, since its '{}' is {}", printable(name),
                      value.describe());
    }
    tensors[name] = value.stored();
  }
  return tensors;
}

FileRecipe weights_file(std::string name, NamedBytes tensors, Serialization serialization) {
  const bool is_safe = serialization == Serialization::Safetensors;
  if (is_safe) require_safetensors_types(tensors);
  return {std::move(name), [is_safe, tensors = std::move(tensors)](const Sink& sink) {
            is_safe ? write_safetensors(tensors, sink) : write_torch_file(dict_of(tensors), sink);
          }};
}

std::vector<FileRecipe> weight_files(const NamedBytes& tensors, Serialization serialization,
                                     int64_t limit) {
  std::unordered_map<const TensorBytes*, size_t> places;
  std::vector<int64_t> bytes;
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) {
    if (places.try_emplace(tensor.get(), bytes.size()).second)
      total += bytes.emplace_back(tensor->bytes);
  }
  const auto ends = plan_split(bytes, limit);
  if (ends.size() == 1)
    return {weights_file(with_suffix(serialization, ""), tensors, serialization)};

  const auto name_of = [&](size_t file) {
    return with_suffix(serialization, fmt::format("-{:05}-of-{:05}", file + 1, ends.size()));
  };
  std::vector<NamedBytes> contents(ends.size());
  Json index{{"metadata", {{"total_size", total}}}};
  std::set<const TensorBytes*> listed;
  for (const auto& [name, tensor] : tensors) {
    const size_t file = std::ranges::upper_bound(ends, places[tensor.get()]) - ends.begin();
    contents[file].emplace_back(name, tensor);
    const bool has_entry =
        listed.insert(tensor.get()).second || serialization == Serialization::Pickle;
    if (has_entry) index["weight_map"][name] = name_of(file);
  }
  std::vector<FileRecipe> files;
  files.reserve(contents.size() + 1);
  for (NamedBytes& own : contents) {
    files.push_back(weights_file(name_of(files.size()), std::move(own), serialization));
  }
  files.push_back({std::string(index_name(serialization)),
                   [text = render_json(index, 2) + '\n'](const Sink& sink) {
                     if (sink) sink(text);
                   }});
  return files;
}

bool is_weight_file(std::string_view name, Serialization serialization) {
  const std::regex suffix(R"(-\d{5}-of-\d{5})");
  return name == index_name(serialization) ||
         std::regex_replace(std::string(name), suffix, "") == with_suffix(serialization, "");
}

std::optional<std::string> find_weights(const FolderView& folder) {
  for (const auto name :
       {SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME}) {
    if (folder.has(std::string(name))) return std::string(name);
  }
  return std::nullopt;
}

StoredTensors read_weights(const FolderView& folder, const std::string& name,
                           const std::function<void(const InputFile&)>& on_file) {
  const auto read_file = [&](const std::string& own) {
    const auto file = folder.open(own);
    if (on_file) on_file(*file);
    return read_one(file);
  };
  if (!name.ends_with(".json")) return read_file(name);
  const auto index = folder.open(name);
  return reading(index->path(), [&] { return read_index(*index, read_file); });
}

}  // namespace accel::detail
