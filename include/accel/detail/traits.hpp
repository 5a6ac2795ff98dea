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

/// Converts to any type, to count an aggregate's fields. With `Of`, only to a base class of `Of`.
template <typename Of = void, size_t Index = 0>
struct AnyField {
  template <typename T>
    requires(std::is_void_v<Of> || (std::is_base_of_v<T, Of> && !std::same_as<T, Of>))
  operator T() const&;
};

inline constexpr size_t most_fields = 8;

/// Counts an aggregate's fields. Returns 0 if it has a base class, an array or over `most_fields`.
template <typename T, size_t... Index>
consteval size_t count_fields() {
  if constexpr (sizeof...(Index) > most_fields || requires { T{AnyField<T>()}; }) {
    return 0;
  } else if constexpr (requires { T{AnyField<void, Index>()..., AnyField<>()}; }) {
    return count_fields<T, Index..., sizeof...(Index)>();
  } else {
    // Parentheses do not reach into arrays, as braces do.
    return std::is_constructible_v<T, AnyField<void, Index>...> ? sizeof...(Index) : 0;
  }
}

/// A program's own struct with public fields that cannot all be copied as bytes, such as tensors.
template <typename T>
concept StructType = std::is_aggregate_v<T> && std::is_class_v<T> && !TupleType<T> &&
                     !std::is_trivially_copyable_v<T> && std::is_default_constructible_v<T> &&
                     std::is_move_assignable_v<T> && count_fields<T>() > 0;

template <typename T>
concept HasMembers = ExampleType<T> || TupleType<T> || StructType<T>;

template <typename T>
auto fields_of_struct(T& value) {
  constexpr size_t count = count_fields<std::remove_const_t<T>>();
  if constexpr (count == 1) {
    auto& [a] = value;
    return std::tie(a);
  } else if constexpr (count == 2) {
    auto& [a, b] = value;
    return std::tie(a, b);
  } else if constexpr (count == 3) {
    auto& [a, b, c] = value;
    return std::tie(a, b, c);
  } else if constexpr (count == 4) {
    auto& [a, b, c, d] = value;
    return std::tie(a, b, c, d);
  } else if constexpr (count == 5) {
    auto& [a, b, c, d, e] = value;
    return std::tie(a, b, c, d, e);
  } else if constexpr (count == 6) {
    auto& [a, b, c, d, e, f] = value;
    return std::tie(a, b, c, d, e, f);
  } else if constexpr (count == 7) {
    auto& [a, b, c, d, e, f, g] = value;
    return std::tie(a, b, c, d, e, f, g);
  } else {
    auto& [a, b, c, d, e, f, g, h] = value;
    return std::tie(a, b, c, d, e, f, g, h);
  }
}

/// A tuple of references to the members of a tuple, an `Example` or a struct.
template <typename T>
auto members_of(T& value) {
  if constexpr (StructType<std::remove_const_t<T>>) {
    return fields_of_struct(value);
  } else if constexpr (!ExampleType<std::remove_const_t<T>>) {
    return std::apply([](auto&... members) { return std::tie(members...); }, value);
  } else if constexpr (requires { value.target; }) {
    return std::tie(value.data, value.target);
  } else {
    return std::tie(value.data);
  }
}

template <typename T, typename Function>
void for_each_member(T& value, Function&& function) {
  std::apply([&](auto&... members) { (function(members), ...); }, members_of(value));
}

}  // namespace accel::detail
