// What a `LoraConfig` means for one model.
#pragma once

#include "tuning/adapter.hpp"

namespace accel::detail {

/// The constructor checks everything, and the model stays as it is until `apply`.
class AdapterPlan {
 public:
  /// `model` must outlive it.
  AdapterPlan(const ModelTensors& model, LoraConfig config);

  /// The tensors that are trained, by their keys in PEFT's file.
  [[nodiscard]] NamedTensors by_key() const;
  /// Also takes the model's frozen tensor for this key from the file. Returns it, or undefined.
  at::Tensor take_base(const std::string& key);
  void apply() const;

 private:
  struct Target {
    LinearLayer layer;
    at::Tensor a, b;
    double scale = 0;
  };

  void choose_saved();
  void choose_targets();
  [[nodiscard]] bool is_saved(std::string_view path) const;
  void add_target(const LinearLayer& layer);

  const ModelTensors& model_;
  std::shared_ptr<Adapter> adapter_;
  std::vector<std::string> saved_modules_;
  NamedTensors saved_;
  std::vector<Target> targets_;
};

/// Throws if the model has no adapter, or several. `call` is for that message.
std::shared_ptr<Adapter> adapter_of(const ModelTensors& model, std::string_view call);

/// The tensors of the model's adapter, by their keys in PEFT's file.
NamedTensors adapter_tensors(const ModelTensors& model, const Adapter& adapter);

/// A parameter or a buffer. Undefined if the model has none of that name.
at::Tensor tensor_named(const ModelTensors& model, const std::string& name);

}  // namespace accel::detail
