// A common interface for all objects that can be registered for checkpointing.
#pragma once

#include <accel/checkpointing.hpp>
#include <accel/detail/plain_state.hpp>

#include <torch/serialize/archive.h>

namespace accel::detail {

/// Has either `model`, or `state_dict` and `load_state_dict`, or `save` and `load`.
struct Stateful {
  std::function<ModelTensors()> model{};
  std::function<StateDict()> state_dict{};
  std::function<void(const StateDict&)> load_state_dict{};
  std::function<void(torch::serialize::OutputArchive&)> save{};
  std::function<void(torch::serialize::InputArchive&)> load{};
  /// Optional. Throws if `load_state_dict` would reject the state, and changes nothing.
  std::function<void(const StateDict&)> check{};
  /// Set by `register_per_rank_state`, for a load on another number of ranks. Its arguments are the
  /// number of ranks that saved, and a function that loads one of those ranks' state into a
  /// `Stateful`.
  std::function<void(int64_t, const std::function<void(int64_t, const Stateful&)>&)> divide{};
  /// The object's address, if it has its own methods to save and load.
  const void* address = nullptr;
};

template <typename Class, typename Function>
Class* declaring_class(Function Class::* /*member*/);

/// An optimizer whose type shows which classes declare its `save()` and `load()`.
template <typename T>
concept VisibleOptimizer = std::derived_from<T, torch::optim::Optimizer> && requires {
  declaring_class(&T::save);
  declaring_class(&T::load);
};

/// C++ cannot list a class's members, but its size shows whether it adds any to a base class.
template <typename T>
consteval bool has_unsaved_members() {
  if constexpr (VisibleOptimizer<T>) {
    return sizeof(T) >
           std::min(sizeof(*declaring_class(&T::save)), sizeof(*declaring_class(&T::load)));
  }
  return false;
}

template <typename T>
Stateful plain_stateful(T& object) {
  const auto load = [](T& target, const StateDict& state) {
    StateUnpacker().unpack(state.at("value"), target);
  };
  return {.state_dict = [&object] { return StateDict{{"value", pack_state(object)}}; },
          .load_state_dict = [&object, load](const StateDict& state) { load(object, state); },
          .check =
              [load](const StateDict& state) {
                T blank{};
                load(blank, state);
              }};
}

template <typename T>
concept HasStateDict =
    requires(T& object) { object.load_state_dict(StateDict(object.state_dict())); };

template <typename T>
concept HasArchive =
    requires(T& object, torch::serialize::OutputArchive& out, torch::serialize::InputArchive& in) {
      object.save(out);
      object.load(in);
    };

template <typename T>
concept SavesItself =
    HasStateDict<T> || (HasArchive<T> && !std::derived_from<T, torch::nn::Module>);

template <typename T>
Stateful make_stateful(T& object) {
  using namespace torch::serialize;
  if constexpr (HasStateDict<T>) {
    return {.state_dict = [&object] { return object.state_dict(); },
            .load_state_dict = [&object](const StateDict& state) { object.load_state_dict(state); },
            .address = &object};
  } else if constexpr (std::derived_from<T, torch::nn::Module> || ModuleHandle<T>) {
    return {.model = [&object] { return tensors_of_any(object); }};
  } else if constexpr (HasArchive<T>) {
    static_assert(
        !has_unsaved_members<T>(),
        "this optimizer has members that it does not save. Implement its save() and load().");
    return {.save = [&object](OutputArchive& archive) { object.save(archive); },
            .load = [&object](InputArchive& archive) { object.load(archive); },
            .address = &object};
  } else if constexpr (is_plain_state<T>()) {
    return plain_stateful(object);
  } else {
    static_assert(never<T>,
                  "register_for_checkpointing() takes a variable that is a number, a string, a "
                  "tensor, an engine of <random>, a standard container of those, a module, or an "
                  "object with state_dict() and load_state_dict() on an "
                  "accel::StateDict, or with LibTorch's save() and load(). What has been prepared, "
                  "such as a scheduler, is saved without it.");
  }
}

template <typename T, typename Divide>
Stateful make_divisible(T& object, Divide divide) {
  Stateful stateful = make_stateful(object);
  stateful.divide = [&object, divide](int64_t ranks, const auto& load) {
    std::vector<T> saved;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      T value{};
      load(rank, make_stateful(value));
      saved.push_back(std::move(value));
    }
    object = divide(std::move(saved));
  };
  return stateful;
}

/// Records whether an optimizer class adds members that its inherited `save()` and `load()` miss.
void note_optimizer_class(const std::type_info& type, bool has_unsaved_members);

template <typename T>
void note_if_optimizer(const T& /*object*/) {
  if constexpr (VisibleOptimizer<T>) note_optimizer_class(typeid(T), has_unsaved_members<T>());
}

}  // namespace accel::detail
