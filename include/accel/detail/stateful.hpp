// One view of the objects that can be registered for checkpointing.
#pragma once

#include <accel/checkpointing.hpp>

#include <torch/serialize/archive.h>

namespace accel::detail {

/// `model`, the next pair or the last pair is set.
struct Stateful {
  std::function<ModelTensors()> model{};
  std::function<StateDict()> state_dict{};
  std::function<void(const StateDict&)> load_state_dict{};
  /// Its state has one entry, whose kind never changes.
  bool is_plain = false;
  std::function<void(torch::serialize::OutputArchive&)> save{};
  std::function<void(torch::serialize::InputArchive&)> load{};
};

/// In place if it can, so that other handles to `target` see the values.
void assign_loaded(at::Tensor& target, const at::Tensor& loaded);

template <typename Stored, typename T>
Stateful plain_stateful(T& object) {
  const auto load = [&object](const StateDict& state) {
    if constexpr (std::same_as<T, at::Tensor>) {
      const c10::IValue& value = state.at("value");
      assign_loaded(object, value.isNone() ? at::Tensor() : value.toTensor());
    } else {
      object = static_cast<T>(state.at("value").to<Stored>());
    }
  };
  return {.state_dict = [&object] { return StateDict{{"value", static_cast<Stored>(object)}}; },
          .load_state_dict = load,
          .is_plain = true};
}

template <typename T>
Stateful make_stateful(T& object) {
  using namespace torch::serialize;
  if constexpr (requires { object.load_state_dict(StateDict(object.state_dict())); }) {
    return {
        .state_dict = [&object] { return object.state_dict(); },
        .load_state_dict = [&object](const StateDict& state) { object.load_state_dict(state); }};
  } else if constexpr (std::derived_from<T, torch::nn::Module> || ModuleHandle<T>) {
    return {.model = [&object] { return tensors_of_any(object); }};
  } else if constexpr (requires(OutputArchive& out, InputArchive& in) {
                         object.save(out);
                         object.load(in);
                       }) {
    return {.save = [&object](OutputArchive& archive) { object.save(archive); },
            .load = [&object](InputArchive& archive) { object.load(archive); }};
  } else if constexpr (std::same_as<T, bool> || std::same_as<T, std::string> ||
                       std::same_as<T, at::Tensor>) {
    return plain_stateful<T>(object);
  } else if constexpr (std::is_arithmetic_v<T> && !std::is_const_v<T>) {
    return plain_stateful<std::conditional_t<std::is_integral_v<T>, int64_t, double>>(object);
  } else {
    static_assert(never<T>,
                  "register_for_checkpointing() takes a variable that is a number, a string, a "
                  "tensor, a module, or an object with state_dict() and load_state_dict() on an "
                  "accel::StateDict, or with LibTorch's save() and load(). What has been prepared, "
                  "such as a scheduler, is saved without it.");
  }
}

}  // namespace accel::detail
