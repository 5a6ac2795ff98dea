// The handles that `Accelerator::prepare` returns. They are cheap to copy, and an object stays
// prepared until its last handle dies.
#pragma once

#include <accel/detail/call_site.hpp>
#include <accel/detail/forward.hpp>
#include <accel/detail/model_tensors.hpp>
#include <accel/detail/traits.hpp>

#include <torch/csrc/jit/api/module.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <memory>
#include <utility>
#include <vector>

namespace accel {

class Accelerator;

namespace detail {
struct ManagedModel;
class ManagedOptimizer;
class ManagedScheduler;
class Preparing;

/// The module behind a holder, a `shared_ptr` or a TorchScript module.
template <typename Model>
auto* module_of(Model& model) {
  if constexpr (std::same_as<std::remove_const_t<Model>, torch::jit::Module>) {
    return &model;
  } else {
    return model.get();
  }
}

template <typename Model>
concept ModuleHandle = std::same_as<Model, torch::jit::Module> || requires(Model model) {
  static_cast<const torch::nn::Module*>(model.get());
};

/// Takes a module, a handle to one, or a prepared model.
template <typename Model>
ModelTensors tensors_of_any(const Model& model) {
  if constexpr (std::derived_from<Model, torch::nn::Module>) {
    return tensors_of(model);
  } else if constexpr (ModuleHandle<Model>) {
    return tensors_of(*module_of(model));
  } else {
    return tensors_of_any(model.model_);
  }
}
}  // namespace detail

/// Keeps its module alive. `Model` is the type that was prepared.
template <typename Model>
class PreparedModel {
 public:
  /// Calls `forward`, under autocast if there is mixed precision. 16-bit results then come back as
  /// float32, also inside standard containers. A TorchScript module takes its inputs one by one,
  /// and returns an `IValue`.
  template <typename... Inputs>
  decltype(auto) operator()(Inputs&&... inputs) const {
    detail::follow_changes_before_training();
    const detail::ForwardScope scope(*mode_);
    using Result = std::remove_cvref_t<decltype(forward(std::forward<Inputs>(inputs)...))>;
    if constexpr (std::same_as<Result, c10::IValue> || detail::holds_tensors<Result>()) {
      Result result = forward(std::forward<Inputs>(inputs)...);
      scope.finish();
      if constexpr (std::same_as<Result, c10::IValue>) {
        scope.widen(result);
      } else {
        scope.widen(detail::leaves_of(result));
      }
      return result;
    } else {
      return detail::call_in(
          scope, [&]() -> decltype(auto) { return forward(std::forward<Inputs>(inputs)...); });
    }
  }

  /// Reaches any member of the module. Autocast is on until the end of the statement, and results
  /// keep their types. Do not store the result.
  auto operator->() const { return detail::ModuleAccess(detail::module_of(model_), *mode_); }

 private:
  friend Accelerator;
  friend detail::Preparing;
  template <typename Any>
  friend detail::ModelTensors detail::tensors_of_any(const Any& model);
  PreparedModel(Model model, std::shared_ptr<detail::ManagedModel> managed,
                std::shared_ptr<const detail::ForwardMode> mode)
      : model_(std::move(model)), managed_(std::move(managed)), mode_(std::move(mode)) {}

  template <typename... Inputs>
  [[nodiscard]] decltype(auto) forward(Inputs&&... inputs) const {
    if constexpr (std::same_as<Model, torch::jit::Module> &&
                  !(std::same_as<std::decay_t<Inputs>, std::vector<c10::IValue>> && ... &&
                    (sizeof...(Inputs) == 1))) {
      return model_.forward({c10::IValue(std::forward<Inputs>(inputs))...});
    } else {
      return detail::module_of(model_)->forward(std::forward<Inputs>(inputs)...);
    }
  }

  mutable Model model_;
  std::shared_ptr<detail::ManagedModel> managed_;
  std::shared_ptr<const detail::ForwardMode> mode_;
};

/// The optimizer must outlive its handles, and be stepped only through them.
class PreparedOptimizer {
 public:
  /// Updates the weights if the accumulation window has closed, and otherwise does nothing. All
  /// ranks must call it.
  void step(detail::CallSite site = detail::CallSite::current()) const;

  /// For optimizers such as LBFGS. The closure calls `Accelerator::backward` and returns the loss,
  /// which is averaged over the ranks. Throws under gradient accumulation.
  // NOLINTNEXTLINE(*-nodiscard): as in LibTorch, callers may ignore the loss.
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure,
                  detail::CallSite site = detail::CallSite::current()) const;

  /// Whether the last step that was due made no update, because a gradient had overflowed.
  [[nodiscard]] bool step_was_skipped() const;

  /// Clears the gradients. Inside an accumulation window, what `step` has already seen stays.
  void zero_grad(bool set_to_none = true,
                 detail::CallSite site = detail::CallSite::current()) const;

  /// Collective for a schedule-free optimizer, whose `train` and `eval` they call. They do nothing
  /// for any other.
  void train(detail::CallSite site = detail::CallSite::current()) const;
  void eval(detail::CallSite site = detail::CallSite::current()) const;

  [[nodiscard]] std::vector<torch::optim::OptimizerParamGroup>& param_groups() const;

 private:
  friend detail::Preparing;
  explicit PreparedOptimizer(std::shared_ptr<detail::ManagedOptimizer> optimizer)
      : optimizer_(std::move(optimizer)) {}

  std::shared_ptr<detail::ManagedOptimizer> optimizer_;
};

/// The scheduler must outlive its handles.
class PreparedScheduler {
 public:
  /// Advances once, whatever the number of ranks. Does nothing in a micro-batch that makes no
  /// update, or if all its optimizer's steps since the last call were skipped.
  void step(detail::CallSite site = detail::CallSite::current()) const;

 private:
  friend detail::Preparing;
  PreparedScheduler(torch::optim::LRScheduler& scheduler,
                    std::shared_ptr<detail::ManagedScheduler> managed)
      : scheduler_(&scheduler), managed_(std::move(managed)) {}

  torch::optim::LRScheduler* scheduler_;
  std::shared_ptr<detail::ManagedScheduler> managed_;
};

/// The scheduler must outlive its handles.
class PreparedPlateauScheduler {
 public:
  /// Steps on the mean of the ranks' metrics, so that all decide alike. All ranks must call it.
  void step(double metric, detail::CallSite site = detail::CallSite::current()) const;

 private:
  friend detail::Preparing;
  PreparedPlateauScheduler(torch::optim::ReduceLROnPlateauScheduler& scheduler,
                           std::shared_ptr<detail::ManagedScheduler> managed)
      : scheduler_(&scheduler), managed_(std::move(managed)) {}

  torch::optim::ReduceLROnPlateauScheduler* scheduler_;
  std::shared_ptr<detail::ManagedScheduler> managed_;
};

}  // namespace accel
