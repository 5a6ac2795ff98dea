// The kinds of container that accel looks into.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>
#include <torch/ordered_dict.h>

#include <concepts>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

namespace accel::detail {

template <typename T, template <typename...> class Template>
inline constexpr bool is_instance = false;
template <template <typename...> class Template, typename... Args>
inline constexpr bool is_instance<Template<Args...>, Template> = true;

template <typename>
inline constexpr bool never = false;

template <typename T>
concept TensorType = std::same_as<T, at::Tensor>;
template <typename T>
concept VectorType = is_instance<T, std::vector>;
template <typename T>
concept OptionalType = is_instance<T, std::optional>;
template <typename T>
concept ExampleType = is_instance<T, torch::data::Example>;
template <typename T>
concept OrderedDictType = is_instance<T, torch::OrderedDict>;
/// `std::tuple`, `std::pair` and `std::array`.
template <typename T>
concept TupleType = requires { sizeof(std::tuple_size<T>); };
/// `std::map` and `std::unordered_map`.
template <typename T>
concept MapType = requires(T map, T::key_type key) {
  typename T::mapped_type;
  map.at(key);
};

/// Calls `function` on each member of a tuple or an `Example`.
template <typename T, typename Function>
void for_each_member(T& value, Function&& function) {
  if constexpr (ExampleType<std::remove_const_t<T>>) {
    function(value.data);
    if constexpr (requires { value.target; }) function(value.target);
  } else {
    std::apply([&](auto&... members) { (function(members), ...); }, value);
  }
}

}  // namespace accel::detail
