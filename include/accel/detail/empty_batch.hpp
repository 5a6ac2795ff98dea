// Makes a batch of 0 samples, for a rank that gets none of an epoch's last samples.
#pragma once

#include <accel/detail/traits.hpp>

#include <algorithm>

namespace accel::detail {

bool make_empty_tensor(at::Tensor& one, const at::Tensor& two);

/// Turns `one` into an empty batch. `one` is a batch of one sample, and `two` a batch of that
/// sample twice. Whatever grows from `one` to `two` is shrunk by as much, so this works with any
/// collate function. Returns false if the batch cannot be emptied, and `one` is then unusable.
template <typename T>
bool make_empty(T& one, const T& two) {
  if constexpr (TensorType<T>) {
    return make_empty_tensor(one, two);
  } else if constexpr (HasMembers<T>) {
    const auto own = members_of(one);
    return [&]<size_t... Index>(std::index_sequence<Index...>) {
      return (make_empty(std::get<Index>(own), std::get<Index>(members_of(two))) && ...);
    }(std::make_index_sequence<std::tuple_size_v<decltype(own)>>());
  } else if constexpr (OptionalType<T>) {
    return one.has_value() == two.has_value() && (!one || make_empty(*one, *two));
  } else if constexpr (MapType<T>) {
    return one.size() == two.size() && std::ranges::all_of(one, [&](auto& entry) {
             return two.contains(entry.first) && make_empty(entry.second, two.at(entry.first));
           });
  } else if constexpr (VectorType<T>) {
    if (two.size() == 2 * one.size()) return one.clear(), true;
    if constexpr (std::is_arithmetic_v<typename T::value_type>) {
      return one == two;
    } else {
      auto other = two.begin();
      return one.size() == two.size() &&
             std::ranges::all_of(one, [&](auto& item) { return make_empty(item, *other++); });
    }
  } else if constexpr (std::is_arithmetic_v<T> && !std::is_const_v<T>) {
    if (two - one == one) one = T();
    return one == T() || one == two;
  } else if constexpr (std::is_enum_v<T> || std::same_as<T, std::string>) {
    return one == two;
  } else {
    return false;
  }
}

}  // namespace accel::detail
