// Models that are written in Python, and saved by `torch.export.save`.
#pragma once

#include <accel/detail/model_tensors.hpp>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace accel {

struct ExportedModelOptions {
  /// An export of the same model after `model.eval()`, which `eval()` then runs with this model's
  /// weights. A model needs it if it draws random numbers other than for dropout, or updates
  /// buffers other than BatchNorm's.
  std::filesystem::path eval_program{};
  /// Allows training where dropout is off or BatchNorm is frozen, because the model, or a part of
  /// it, was exported in evaluation mode.
  bool allow_eval_mode = false;
  /// The file may call the operators of these namespaces, such as "torchvision", beside ATen's. The
  /// program must link their library.
  std::vector<std::string> trusted_namespaces{};
};

/// Tensors by the names of the arguments of the Python model's `forward`.
using NamedInputs = std::map<std::string, at::Tensor>;

class ExportedModelImpl;

namespace detail {

struct ExportedState;
ExportedState& state_of(const ExportedModelImpl& model);

/// A module of the Python model. It holds its tensors, and has its class as `name()`.
class ExportedModule : public torch::nn::Module {
 public:
  using Module::Module;

  /// Further names of tied tensors, which are registered once, under their first name.
  NamedTensors tied_parameters;
  NamedTensors tied_buffers;
  /// The buffers with `persistent=False`.
  std::vector<std::string> unsaved_buffers;
  std::vector<at::Tensor> sparse_tables;
};

}  // namespace detail

/// The module behind `ExportedModel`. Parameters, buffers and submodules have their names in
/// Python.
class ExportedModelImpl : public detail::ExportedModule {
 public:
  /// Verifies the file, and keeps it open: a large weight is read only when it is first used, or
  /// prepared. Throws `Damage` for a file that is damaged or of a newer schema, and `Error` for an
  /// operator that is missing or not allowed.
  explicit ExportedModelImpl(const std::filesystem::path& file,
                             const ExportedModelOptions& options = {});

  /// Returns the first output. Takes the inputs one by one, as a vector, or as `NamedInputs`.
  /// Throws `Error` if they do not fit what the model was exported with.
  template <typename... Inputs>
  at::Tensor forward(const Inputs&... inputs) {
    return first_of(forward_all(inputs...));
  }

  /// Returns all outputs, with tuples and dicts flattened in their order.
  std::vector<at::Tensor> forward_all(const std::vector<at::Tensor>& inputs);
  std::vector<at::Tensor> forward_all(const NamedInputs& inputs);
  template <std::same_as<at::Tensor>... Tensors>
  std::vector<at::Tensor> forward_all(const Tensors&... inputs) {
    return forward_all(std::vector<at::Tensor>{inputs...});
  }

  [[nodiscard]] const std::vector<std::string>& input_names() const;

  /// As in Python, a dtype applies only to floating tensors.
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;

  /// These throw while `tp_size` leaves this rank only slices of the weights.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend detail::ExportedState& detail::state_of(const ExportedModelImpl& model);

  explicit ExportedModelImpl(std::shared_ptr<detail::ExportedState> state);
  static at::Tensor first_of(const std::vector<at::Tensor>& outputs);
  void convert(std::optional<torch::Device> device, std::optional<torch::Dtype> dtype);

  std::shared_ptr<detail::ExportedState> state_;
};

/// A module holder, like `torch::nn::Linear`.
class ExportedModel : public torch::nn::ModuleHolder<ExportedModelImpl> {
 public:
  ExportedModel(std::nullptr_t) : ModuleHolder(nullptr) {}  // NOLINT(*-explicit-constructor)
  explicit ExportedModel(const std::filesystem::path& file,
                         const ExportedModelOptions& options = {})
      : ModuleHolder(std::make_shared<ExportedModelImpl>(file, options)) {}

  /// LibTorch's holder cannot call an overloaded `forward`.
  template <typename... Inputs>
  at::Tensor operator()(const Inputs&... inputs) const {
    return impl_->forward(inputs...);
  }
};

}  // namespace accel
