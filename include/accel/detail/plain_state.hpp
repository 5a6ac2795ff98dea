// Converts plain variables and standard containers to and from the values of a checkpoint.
#pragma once

#include <accel/detail/traits.hpp>

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <sstream>

namespace accel::detail {

template <typename T>
concept NumberType = std::is_arithmetic_v<T> || std::is_enum_v<T>;
/// An engine or a distribution of <random>, whose stream operators cover its whole state.
template <typename T>
concept RandomType = requires(T random, std::ostream& out, std::istream& in) {
  typename T::result_type;
  out << random;
  in >> random;
};
/// `std::vector`, `std::deque`, `std::list` and the sets.
template <typename T>
concept CollectionType =
    requires(T items, T::value_type item) { items.insert(items.end(), item); } && !MapType<T>;

template <typename T>
consteval bool is_plain_state() {
  if constexpr (NumberType<T> || TensorType<T> || RandomType<T> || std::same_as<T, std::string>) {
    return !std::is_const_v<T>;
  } else if constexpr (TupleType<T>) {
    return []<size_t... Index>(std::index_sequence<Index...>) {
      return (is_plain_state<std::tuple_element_t<Index, T>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (MapType<T>) {
    return is_plain_state<typename T::key_type>() && is_plain_state<typename T::mapped_type>();
  } else if constexpr (CollectionType<T> || OptionalType<T>) {
    return is_plain_state<typename T::value_type>();
  } else {
    return false;
  }
}

template <typename T>
using WidestNumber = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

/// Packs numbers into one tensor, since a file may hold only so many separate values.
c10::IValue pack_numbers(const std::vector<double>& numbers);
c10::IValue pack_numbers(const std::vector<int64_t>& numbers);

template <typename T>
c10::IValue pack_state(const T& object) {
  if constexpr (std::same_as<T, bool> || std::same_as<T, std::string> || TensorType<T>) {
    return object;
  } else if constexpr (NumberType<T>) {
    return static_cast<WidestNumber<T>>(object);
  } else if constexpr (RandomType<T>) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << object;
    return text.str();
  } else if constexpr (CollectionType<T> &&
                       requires { requires NumberType<typename T::value_type>; }) {
    using Number = WidestNumber<typename T::value_type>;
    std::vector<Number> numbers;
    numbers.reserve(object.size());
    for (const typename T::value_type item : object) numbers.push_back(static_cast<Number>(item));
    return pack_numbers(numbers);
  } else {
    std::vector<c10::IValue> items;
    const auto add = [&](const auto& item) { items.push_back(pack_state(item)); };
    if constexpr (TupleType<T>) {
      for_each_member(object, add);
    } else if constexpr (OptionalType<T>) {
      if (object) add(*object);
    } else {
      for (const auto& item : object) add(item);
    }
    return c10::ivalue::Tuple::create(std::move(items));
  }
}

/// Reverses `pack_state`. Throws `c10::Error` if the value was packed from another type.
class StateUnpacker {
 public:
  template <typename T>
  void unpack(const c10::IValue& value, T& object) {
    if constexpr (TensorType<T>) {
      assign(object, value.toTensor());
    } else if constexpr (std::same_as<T, bool> || std::same_as<T, std::string>) {
      object = value.to<T>();
    } else if constexpr (NumberType<T>) {
      object = static_cast<T>(value.to<WidestNumber<T>>());
    } else if constexpr (RandomType<T>) {
      std::istringstream text(value.toStringRef());
      text.imbue(std::locale::classic());
      TORCH_CHECK(text >> object);
    } else if constexpr (TupleType<T>) {
      const auto& items = value.toTupleRef().elements();
      TORCH_CHECK(items.size() == std::tuple_size_v<T>);
      size_t index = 0;
      for_each_member(object, [&](auto& member) { this->unpack(items[index++], member); });
    } else if constexpr (OptionalType<T>) {
      const auto& items = value.toTupleRef().elements();
      if (items.empty()) return object.reset();
      unpack(items[0], object ? *object : object.emplace());
    } else if constexpr (MapType<T>) {
      unpack_map(value, object);
    } else {
      unpack_collection(value, object);
    }
  }

 private:
  template <typename T>
  void unpack_map(const c10::IValue& value, T& object) {
    T earlier = object;
    object.clear();
    for (const c10::IValue& item : value.toTupleRef().elements()) {
      const auto& pair = item.toTupleRef().elements();
      typename T::key_type key{};
      unpack(pair.at(0), key);
      unpack(pair.at(1), object[key] = earlier[key]);
    }
  }

  template <typename T>
  void unpack_collection(const c10::IValue& value, T& object) {
    using Item = T::value_type;
    std::vector<Item> items(object.begin(), object.end());
    if constexpr (NumberType<Item>) {
      const at::Tensor& numbers = value.toTensor();
      const auto* first = numbers.const_data_ptr<WidestNumber<Item>>();
      items.resize(numbers.numel());
      for (size_t index = 0; index < items.size(); ++index)
        items[index] = static_cast<Item>(first[index]);
    } else {
      const auto& saved = value.toTupleRef().elements();
      items.resize(saved.size());
      for (size_t index = 0; index < items.size(); ++index) unpack(saved[index], items[index]);
    }
    object.clear();
    std::ranges::copy(items, std::inserter(object, object.end()));
  }

  /// Copies into `target` in place if possible, so that other handles to it see the values.
  void assign(at::Tensor& target, const at::Tensor& loaded);

  std::set<const void*> written_;
};

}  // namespace accel::detail
