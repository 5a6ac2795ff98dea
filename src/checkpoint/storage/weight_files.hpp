// A model's weights in one file, or split into several with an index, as Hugging Face has them.
#pragma once

#include "checkpoint/storage/folder.hpp"
#include "formats/datum.hpp"

namespace accel::detail {

enum class Serialization : std::uint8_t { Safetensors, Pickle };

inline Serialization serialization_of(bool is_safe) {
  return is_safe ? Serialization::Safetensors : Serialization::Pickle;
}

/// A file that is yet to be written: its name, and a function that produces its bytes.
struct FileRecipe {
  std::string name;
  std::function<void(const Sink&)> write;
};

/// Splits tensors of these sizes into files, in order, and returns the end index of each file. A
/// file holds at most `limit` bytes, or else one tensor.
std::vector<size_t> plan_split(std::span<const int64_t> bytes, int64_t limit);

Datum dict_of(const NamedBytes& tensors);
/// Reads a flat state dict. Throws `Malformed` if a value is not a tensor.
StoredTensors tensors_in(const Datum& dict);

/// Plans one file of weights. Throws if the serialization lacks a tensor's dtype.
FileRecipe weights_file(std::string name, NamedBytes tensors, Serialization serialization);
/// Plans a model's files: one, or several of at most `limit` bytes and an index.
std::vector<FileRecipe> weight_files(const NamedBytes& tensors, Serialization serialization,
                                     int64_t limit);

/// Whether `weight_files` could have chosen this name.
bool is_weight_file(std::string_view name, Serialization serialization);
/// Returns the name of the folder's weight file or index, as Accelerate, transformers or diffusers
/// name it, or else of its only variant, such as model.fp16.safetensors. Throws if there is none.
std::string choose_weights(const FolderView& folder);

/// Collects the tensors of an index's files. Throws `Malformed` if one lies outside its folder.
StoredTensors read_index(const InputFile& file,
                         const std::function<StoredTensors(const std::string&)>& read_file);

/// Reads the headers of a weight file or an index, and calls `on_file` for each file with weights.
/// `entry` is as for `find_state_dict`. Throws `Damage`.
StoredTensors read_weights(const FolderView& folder, const std::string& name,
                           const std::function<void(const InputFile&)>& on_file = nullptr,
                           std::string_view entry = {});

}  // namespace accel::detail
