// LoRA adapters for C++ modules and exported models, in the files of Hugging Face's PEFT.
#pragma once

#include <accel/prepared.hpp>
#include <accel/scope.hpp>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace accel {

/// As in PEFT. A layer adds `lora_alpha / r` times B A x to its output.
struct LoraConfig {
  int64_t r = 8;
  /// The linear layers whose path is, or ends with, one of these names. `{"all-linear"}` stands for
  /// all but the output layer.
  std::vector<std::string> target_modules{};
  /// In place of `target_modules`: a regular expression for a layer's whole path.
  std::string target_pattern{};
  double lora_alpha = 8;
  /// Dropout on the adapter's input.
  double lora_dropout = 0;
  /// Divides `lora_alpha` by the square root of `r` instead.
  bool use_rslora = false;
  /// Modules that are trained in full and saved with the adapter, by the end of their path.
  std::vector<std::string> modules_to_save{};
  /// Other values of `r` and `lora_alpha`, by regular expressions for the end of a layer's path.
  /// The first match counts.
  std::vector<std::pair<std::string, int64_t>> rank_pattern{};
  std::vector<std::pair<std::string, double>> alpha_pattern{};
  /// These only go into the adapter's file.
  std::string base_model_name_or_path{};
  std::string task_type{};
};

namespace detail {
void add_lora_to(const ModelTensors& model, const LoraConfig& config);
void load_adapter_into(const ModelTensors& model, const std::filesystem::path& folder);
void merge_adapter_of(const ModelTensors& model);
}  // namespace detail

/// Gives each target layer the trainable parameters `lora_A` and `lora_B`, and freezes the rest of
/// the model. Call it before you make the optimizer, and before `prepare`. If it throws, nothing
/// has changed.
template <typename Model>
void add_lora(const Model& model, const LoraConfig& config) {
  detail::add_lora_to(detail::tensors_of_any(model), config);
}

/// `add_lora` with the options and the values in a folder that PEFT or `save_adapter` has written.
/// Throws for an option that accel lacks.
template <typename Model>
void load_adapter(const Model& model, const std::filesystem::path& folder) {
  detail::load_adapter_into(detail::tensors_of_any(model), folder);
}

/// Adds the adapter into the layers' weights, and removes it. Collective for a prepared model.
template <typename Model>
void merge_adapter(const Model& model, detail::CallSite site = detail::CallSite::current()) {
  const detail::AtCallSite here(site);
  detail::merge_adapter_of(detail::tensors_of_any(model));
}

/// While the scope lasts, the model computes as it did without its adapter, as for a reference
/// pass. All ranks must open it, and call `backward` only after it has ended.
template <typename Model>
Scope disable_adapter(const Model& model) {
  return detail::disable_adapter_of(detail::tensors_of_any(model));
}

}  // namespace accel
