#include "checkpoint/storage/weight_files.hpp"

#include <accel/constants.hpp>

#include <fmt/ranges.h>

#include <climits>
#include <regex>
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
std::vector<std::string> variants_in(const FolderView& folder, std::string_view extension) {
  const std::regex pattern(fmt::format(
      R"((diffusion_)?(pytorch_)?model(\.\w+\.{0}|\.{0}\.index\.\w+\.json|\.{0}\.\w+\.index\.json))",
      extension));
  std::vector<std::string> variants;
  for (const std::string& name : folder.names()) {
    if (std::regex_match(name, pattern)) variants.push_back(name);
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
  static const std::regex suffix(R"(-\d{5,}-of-\d{5,})");
  return name == index_name(serialization) ||
         std::regex_replace(std::string(name), suffix, "") == with_suffix(serialization, "");
}

std::optional<std::string> find_weights(const FolderView& folder) {
  for (const std::string_view name : std::initializer_list<std::string_view>{
           SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME,
           "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json",
           "diffusion_pytorch_model.bin", "diffusion_pytorch_model.bin.index.json"}) {
    if (folder.has(std::string(name))) return std::string(name);
  }
  return std::nullopt;
}

std::string choose_weights(const FolderView& folder) {
  if (auto name = find_weights(folder)) return *name;
  for (const std::string_view extension : {"safetensors", "bin"}) {
    const auto variants = variants_in(folder, extension);
    if (variants.size() == 1) return variants[0];
    if (variants.empty()) continue;
    fail("{} has several variants of its weights: {}. Pass the path of one.", shown(folder.path()),
         fmt::join(variants, ", "));
  }
  std::vector<std::string> models;
  for (const std::string& name :
       folder.has("model_index.json") ? folder.names() : std::set<std::string>()) {
    const FolderView inner(folder.locate(name));
    if (is_directory(inner.path()) &&
        (find_weights(inner) || !variants_in(inner, "(safetensors|bin)").empty())) {
      models.push_back(printable(name));
    }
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
  StoredTensors tensors;
  if (name.ends_with(".json")) {
    const auto index = folder.open(name);
    tensors = reading(index->path(), [&] {
      return read_index(*index, [&](const std::string& own) {
        return read_file(own, InputFile::Keep::Closed, {});
      });
    });
    if (!entry.empty()) tensors = tensors_below(tensors, entry);
  } else {
    tensors = read_file(name, InputFile::Keep::Open, entry);
  }
  if (!entry.empty() && tensors.empty())
    fail("{} has no tensor below the entry '{}'", shown(folder.locate(name)), printable(entry));
  return tensors;
}

}  // namespace accel::detail
