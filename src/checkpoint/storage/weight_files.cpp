#include "checkpoint/storage/weight_files.hpp"

#include <accel/constants.hpp>

#include <fmt/ranges.h>

#include <climits>
#include <unordered_map>

#include "base/text.hpp"
#include "formats/json.hpp"
#include "formats/safetensors.hpp"
#include "formats/state_dicts.hpp"
#include "formats/torch_file.hpp"
#include "formats/zip.hpp"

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

StoredTensors read_one(const std::shared_ptr<const InputFile>& file, std::string_view entry) {
  // Files in a download cache, say, have no extension.
  const bool looks_safe = !is_zip(*file) && file->size() > 8 && file->read(8, 1) == "{";
  if (looks_safe || file->path().extension() == ".safetensors")
    return entry.empty() ? read_safetensors(file) : tensors_below(read_safetensors(file), entry);
  return reading(file->path(), [&] { return find_state_dict(read_torch_file(file), entry); });
}

// One spelling for each file: "./a//b" is "a/b".
std::string name_inside_folder(const Json& value) {
  if (!value.is_string()) throw Malformed("its weight_map holds something other than a name");
  const auto& given = value.get_ref<const std::string&>();
  // Links are followed, since Hugging Face's cache consists of them, so "a/.." could be anywhere.
  if (given.size() < PATH_MAX && std::ranges::count(Path(given), Path("..")) == 0) {
    std::string name = Path(given).lexically_normal();
    if (stays_inside(name)) return name;
  }
  throw Malformed("it names {}, outside its folder", printable(given));
}

// Such as model.fp16.safetensors and diffusion_pytorch_model.safetensors.index.fp16.json.
bool is_variant_name(const std::string& name, std::string_view extension) {
  const std::vector<std::string> parts = split(name, '.');
  const auto stems = {"model", "pytorch_model", "diffusion_model", "diffusion_pytorch_model"};
  if (parts.empty() || std::ranges::count(stems, parts[0]) == 0) return false;
  const auto is_word_letter = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  };
  return std::ranges::any_of(parts, [&](const std::string& variant) {
    return !variant.empty() && std::ranges::all_of(variant, is_word_letter) &&
           (name == fmt::format("{}.{}.{}", parts[0], variant, extension) ||
            name == fmt::format("{}.{}.index.{}.json", parts[0], extension, variant) ||
            name == fmt::format("{}.{}.{}.index.json", parts[0], extension, variant));
  });
}

// Returns the first of the usual names that the folder has, or else all its variants in one format.
std::vector<std::string> weight_candidates(const FolderView& folder) {
  for (const std::string_view name : std::initializer_list<std::string_view>{
           SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME,
           "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json",
           "diffusion_pytorch_model.bin", "diffusion_pytorch_model.bin.index.json"}) {
    if (folder.has(name)) return {std::string(name)};
  }
  std::vector<std::string> variants;
  for (const std::string_view extension : {"safetensors", "bin"}) {
    for (const std::string& name : folder.names()) {
      if (is_variant_name(name, extension)) variants.push_back(name);
    }
    if (!variants.empty()) break;
  }
  return variants;
}

}  // namespace

StoredTensors read_index(const InputFile& file,
                         const std::function<StoredTensors(const std::string&)>& read_file) {
  const Json index = parse_json(read_json_text(file, 0, file.size()));
  std::map<std::string, StoredTensors> files;
  StoredTensors tensors;
  int64_t count = 0;
  for (const auto& item : member(index, "weight_map", Json::value_t::object).items()) {
    const std::string name = name_inside_folder(item.value());
    const auto [entry, is_new] = files.try_emplace(name);
    if (is_new) {
      entry->second = read_file(name);
      count += std::ssize(entry->second);
    }
    if (count > file_limits::tensors)
      throw Malformed("its files have too many tensors: the limit is {}", file_limits::tensors);
    if (!entry->second.contains(item.key())) {
      if (is_extra_state(item.key())) continue;
      throw Malformed("it places {} in {}, which lacks it", printable(item.key()), printable(name));
    }
    tensors[item.key()] = entry->second.at(item.key());
  }
  // An index does not list aliases.
  for (auto& [name, contents] : files) tensors.merge(contents);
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
      if (is_extra_state(name)) continue;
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
            is_safe ? write_safetensors(tensors, sink)
                    : write_torch_file(dict_of(tensors), sink, file_limits::pickle_values);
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
  if (name == index_name(serialization) || name == with_suffix(serialization, "")) return true;
  // Such as model-00001-of-00002.safetensors.
  const std::vector<std::string> parts = split(name.substr(0, name.rfind('.')), '-');
  const auto is_number = [](const std::string& part) {
    return part.size() >= 5 && part.find_first_not_of("0123456789") == std::string::npos;
  };
  return parts.size() == 4 && is_number(parts[1]) && is_number(parts[3]) &&
         name == with_suffix(serialization, fmt::format("-{}-of-{}", parts[1], parts[3]));
}

std::string choose_weights(const FolderView& folder) {
  const std::vector<std::string> candidates = weight_candidates(folder);
  if (candidates.size() == 1) return candidates[0];
  if (!candidates.empty()) {
    fail("{} has several variants of its weights: {}. Pass the path of one.", shown(folder.path()),
         fmt::join(candidates, ", "));
  }
  std::vector<std::string> models;
  for (const std::string& name :
       folder.has("model_index.json") ? folder.names() : std::set<std::string>()) {
    const FolderView inner(folder.locate(name));
    if (is_directory(inner.path()) && !weight_candidates(inner).empty())
      models.push_back(printable(name));
  }
  if (!models.empty()) {
    fail("{} is a diffusers pipeline. Pass the folder of one of its models: {}.",
         shown(folder.path()), fmt::join(models, ", "));
  }
  fail(
      "{} has neither {} nor {}, nor an index of either. Pass the path of the file with the "
      "weights.",
      shown(folder.path()), SAFE_WEIGHTS_NAME, WEIGHTS_NAME);
}

StoredTensors read_weights(const FolderView& folder, const std::string& name,
                           const std::function<void(const InputFile&)>& on_file,
                           std::string_view entry) {
  const auto read_file = [&](const std::string& own, InputFile::Keep keep,
                             std::string_view own_entry) {
    const auto file = std::make_shared<const InputFile>(folder.locate(own), keep);
    if (on_file) on_file(*file);
    return read_one(file, own_entry);
  };
  if (!name.ends_with(".json")) return read_file(name, InputFile::Keep::Open, entry);
  const auto index = folder.open(name);
  const auto read_listed = [&](const std::string& own) {
    return read_file(own, InputFile::Keep::Closed, {});
  };
  const StoredTensors all = reading(index->path(), [&] { return read_index(*index, read_listed); });
  return entry.empty() ? all : tensors_below(all, entry);
}

}  // namespace accel::detail
