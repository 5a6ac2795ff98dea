// A model's weights in one file, or split into several with an index, as Hugging Face has them.
#pragma once

#include "checkpoint/storage/folder.hpp"
#include "formats/datum.hpp"

namespace accel::detail {

enum class Serialization : std::uint8_t { Safetensors, Pickle };

inline Serialization serialization_of(bool is_safe) {
  return is_safe ? Serialization::Safetensors : Serialization::Pickle;
}

struct FileRecipe {
  std::string name;
  std::function<void(const Sink&)> write;
};

/// Where files end if tensors of these sizes fill them in order. A file holds at most `limit`
/// bytes, or else one tensor.
std::vector<size_t> plan_split(std::span<const int64_t> bytes, int64_t limit);

Datum dict_of(const NamedBytes& tensors);
/// Throws `Malformed` unless it is a dict of tensors by name.
StoredTensors tensors_in(const Datum& dict);

/// Throws if the serialization lacks a tensor's type.
FileRecipe weights_file(std::string name, NamedBytes tensors, Serialization serialization);
std::vector<FileRecipe> weight_files(const NamedBytes& tensors, Serialization serialization,
                                     int64_t limit);

/// Whether `weight_files` could have chosen this name.
bool is_weight_file(std::string_view name, Serialization serialization);
/// The file or index from which a folder's weights are read, if it has any under the names of
/// Accelerate, transformers or diffusers.
std::optional<std::string> find_weights(const FolderView& folder);
/// Also takes a folder's only variant, such as model.fp16.safetensors. Throws, saying what the
/// folder has instead, if there is none.
std::string choose_weights(const FolderView& folder);

/// Throws `Malformed` rather than ask `read_file` for a name outside the index's folder.
StoredTensors read_index(const InputFile& file,
                         const std::function<StoredTensors(const std::string&)>& read_file);

/// Takes a file in either serialization, or an index of files in the same folder. Throws `Damage`.
/// It tells `on_file` of each file with weights. `entry` is as for `find_state_dict`.
StoredTensors read_weights(const FolderView& folder, const std::string& name,
                           const std::function<void(const InputFile&)>& on_file = nullptr,
                           std::string_view entry = {});

}  // namespace accel::detail
