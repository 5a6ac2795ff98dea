// The options for saving and loading, and a loader of weights that needs no `Accelerator`.
#pragma once

#include <accel/constants.hpp>
#include <accel/detail/model_tensors.hpp>
#include <accel/prepared.hpp>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace accel {

/// An object's state: numbers, strings and tensors, alone or in lists, tuples and dicts.
using StateDict = std::map<std::string, c10::IValue>;

/// A hook for saves or loads. Its argument is the checkpoint's folder that is being written or
/// read.
using StateHook = std::function<void(const std::filesystem::path&)>;

struct SaveStateOptions {
  /// If false, a `FULL_STATE_DICT` has pytorch_model.bin in place of model.safetensors.
  bool safe_serialization = true;
};

struct SaveModelOptions {
  /// In bytes. A model above this size is split into several files and an index.
  int64_t max_shard_size = 10'000'000'000;
  /// If false, the files have the format of Python's `torch.save` in place of safetensors.
  bool safe_serialization = true;
  /// Maps a tensor's name in the model to its name in the files, such as a Python model's. Return
  /// `std::nullopt` to leave it out.
  std::function<std::optional<std::string>(const std::string&)> rename{};
  /// Under `qat`, each rounded layer's `weight` is written as integers, with a `weight_scale` that
  /// multiplies them.
  bool quantized = false;
};

struct LoadModelOptions {
  /// If true, the load throws unless the model and the files have the same tensor names. Shapes
  /// must match either way.
  bool strict = true;
  /// Maps a tensor's name in the files to its name in the model. Return `std::nullopt` to skip it.
  std::function<std::optional<std::string>(const std::string&)> rename{};
  /// Loads only the state dict under this key of the file, such as "ema" or "state_dict.generator".
  /// By default the usual keys are tried, such as "model" and "state_dict".
  std::string entry{};
};

struct IncompatibleKeys {
  std::vector<std::string> missing_keys;     ///< Only in the model. They keep their values.
  std::vector<std::string> unexpected_keys;  ///< Only in the files.
};

namespace detail {
IncompatibleKeys load_weights(const ModelTensors& model, const std::filesystem::path& checkpoint,
                              const LoadModelOptions& options);
}

/// Loads weights into `model` from a safetensors file, a file from Python's `torch.save` or
/// LibTorch's `torch::save`, an index of such files, or a folder that holds one of these. Values
/// are converted to the model's dtypes. A mismatch or a malformed file throws before anything
/// changes.
///
/// `model` is a module, its holder or `shared_ptr`, or its prepared handle. For a prepared model
/// the call is collective, and each rank reads only its own shards.
template <typename Model>
IncompatibleKeys load_checkpoint_in_model(const Model& model,
                                          const std::filesystem::path& checkpoint,
                                          const LoadModelOptions& options = {},
                                          detail::CallSite site = detail::CallSite::current()) {
  const detail::AtCallSite here(site);
  return detail::load_weights(detail::tensors_of_any(model), checkpoint, options);
}

}  // namespace accel
