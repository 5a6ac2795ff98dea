#pragma once

#include <accel/detail/leaves.hpp>

#include <functional>
#include <optional>
#include <tuple>
#include <utility>

namespace accel {
namespace detail {

/// Runs a region again, with these tensors as the tensors of its inputs.
using Replay = std::function<void(const std::vector<at::Tensor>&)>;

/// A defined tensor without elements.
at::Tensor make_stand_in();

void run_marked_region(const std::vector<at::Tensor>& inputs, const std::function<void()>& run,
                       Replay replay);

template <typename Function, typename... Inputs>
auto call_region(Function function, std::tuple<Inputs...>& inputs) {  // NOLINT(*-value-param)
  if constexpr (std::is_invocable_v<Function&, Inputs&...>) {
    return std::apply(function, inputs);
  } else {
    return std::apply([&](Inputs&... values) { return function->forward(values...); }, inputs);
  }
}

}  // namespace detail

/// Activation checkpointing. Returns `function(inputs...)`, but frees the activations that backward
/// needs, and runs the function again during backward. Gradients are bit-identical, since random
/// draws and autocast are replayed. Writes to outside tensors, such as BatchNorm's running
/// statistics, take effect once. Calls may nest.
///
/// `function` is a module or any callable. It is copied, like the inputs. Whatever it refers to
/// must stay alive and unchanged until backward, which throws if such a tensor has changed. The
/// option `activation_checkpointing` can turn recomputation off. No `Accelerator` is needed.
template <typename Function, typename... Inputs>
auto checkpoint(Function function, Inputs... inputs) {
  std::tuple<Inputs...> arguments(std::move(inputs)...);
  // The replay holds no tensor itself, so that an enclosing region can drop these too.
  auto shell = arguments;
  std::vector<at::Tensor> tensors;
  const at::Tensor stand_in = detail::make_stand_in();
  for (at::Tensor* leaf : detail::leaves_of(shell).tensors) {
    tensors.push_back(std::exchange(*leaf, stand_in));
  }
  std::optional<decltype(detail::call_region(function, arguments))> result;
  detail::run_marked_region(
      tensors, [&] { result.emplace(detail::call_region(function, arguments)); },
      [function, shell](const std::vector<at::Tensor>& values) {
        auto again = shell;
        auto value = values.begin();
        for (at::Tensor* leaf : detail::leaves_of(again).tensors) *leaf = *value++;
        detail::call_region(function, again);
      });
  return std::move(*result);  // NOLINT(*-unchecked-optional-access): the region ran, or threw.
}

}  // namespace accel
