// The part of `Accelerator` that takes in models, optimizers, schedulers and loaders.
#pragma once

#include <accel/data_loader.hpp>
#include <accel/error.hpp>
#include <accel/prepared.hpp>
#include <accel/saving.hpp>

#include <tuple>

namespace accel::detail {

class Preparing : public Saving {
 public:
  /// Collective. Takes modules (a holder, a `shared_ptr` or TorchScript), optimizers, schedulers
  /// and `DataLoader`s, and returns a handle for one argument or a tuple of handles for several.
  /// All ranks get rank 0's weights and buffers, on `device()`. An object that is prepared
  /// again is taken as it now is.
  template <typename A>
  [[nodiscard]] auto prepare(A&& a, CallSite site = CallSite::current()) {
    return std::get<0>(prepare_all(site, std::forward<A>(a)));
  }
  template <typename A, typename B>
  [[nodiscard]] auto prepare(A&& a, B&& b, CallSite site = CallSite::current()) {
    return prepare_all(site, std::forward<A>(a), std::forward<B>(b));
  }
  template <typename A, typename B, typename C>
  [[nodiscard]] auto prepare(A&& a, B&& b, C&& c, CallSite site = CallSite::current()) {
    return prepare_all(site, std::forward<A>(a), std::forward<B>(b), std::forward<C>(c));
  }
  template <typename A, typename B, typename C, typename D>
  [[nodiscard]] auto prepare(A&& a, B&& b, C&& c, D&& d, CallSite site = CallSite::current()) {
    return prepare_all(site, std::forward<A>(a), std::forward<B>(b), std::forward<C>(c),
                       std::forward<D>(d));
  }
  /// No default argument can follow a pack, so this form's errors name only the call before it.
  template <typename... Objects>
    requires(sizeof...(Objects) > 4)
  [[nodiscard]] auto prepare(Objects&&... objects) {
    return prepare_all({}, std::forward<Objects>(objects)...);
  }

 protected:
  using Saving::Saving;
  ~Preparing() = default;

 private:
  template <typename... Objects>
  auto prepare_all(CallSite site, Objects&&... objects) {
    const AtCallSite here(site);
    // Models go first, so that an optimizer's weights are known by their names.
    [[maybe_unused]] const std::array<std::shared_ptr<ManagedModel>, sizeof...(Objects)> models{
        register_if_model(objects)...};
    (note_if_optimizer(objects), ...);
    std::tuple handles{prepare_one(std::forward<Objects>(objects))...};
    continue_loading();
    return handles;
  }

  template <typename T>
  std::shared_ptr<ManagedModel> register_if_model(const T& object) {
    if constexpr (ModuleHandle<T>) {
      if constexpr (!std::same_as<T, torch::jit::Module>) {
        if (!object) throw Error("accel: prepare() was given an empty module");
      } else {
        run_as_written(object);
      }
      return register_model(tensors_of_any(object));
    } else {
      return nullptr;
    }
  }

  template <typename Object>
  auto prepare_one(Object&& object) {
    using T = std::remove_cvref_t<Object>;
    if constexpr (ModuleHandle<T>) {
      auto managed = register_if_model(object);
      auto mode = forward_mode(*managed);
      return PreparedModel<T>(std::forward<Object>(object), std::move(managed), std::move(mode));
    } else if constexpr (is_instance<T, PreparedModel>) {
      return prepare_one(object.model_);
    } else if constexpr (is_instance<T, DataLoader>) {
      prepare_loader(object);
      return T(std::forward<Object>(object));
    } else if constexpr (requires { this->prepare_object(std::forward<Object>(object)); }) {
      return prepare_object(std::forward<Object>(object));
    } else {
      static_assert(
          never<T>,
          "prepare() takes a module holder, a shared_ptr to a module, a TorchScript "
          "module, an accel::DataLoader, or a reference to an optimizer or scheduler that "
          "outlives its handle. In place of torch::data::make_data_loader(dataset), pass "
          "accel::DataLoader(dataset, {...}).");
    }
  }

  std::shared_ptr<ManagedModel> register_model(const ModelTensors& tensors);
  [[nodiscard]] std::shared_ptr<const ForwardMode> forward_mode(const ManagedModel& model) const;
  void prepare_loader(const LoaderHandle& loader);
  PreparedOptimizer prepare_object(torch::optim::Optimizer& optimizer);
  PreparedOptimizer prepare_object(const PreparedOptimizer& optimizer);
  PreparedScheduler prepare_object(torch::optim::LRScheduler& scheduler);
  PreparedScheduler prepare_object(const PreparedScheduler& scheduler);
  PreparedPlateauScheduler prepare_object(torch::optim::ReduceLROnPlateauScheduler& scheduler);
  PreparedPlateauScheduler prepare_object(const PreparedPlateauScheduler& scheduler);
};

}  // namespace accel::detail
