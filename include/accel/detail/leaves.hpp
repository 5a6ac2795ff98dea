// Finding the tensors in nested containers.
#pragma once

#include <accel/detail/traits.hpp>

#include <algorithm>
#include <string>
#include <vector>

namespace accel::detail {

/// The defined tensors of a value, in an order that is the same on all ranks.
struct Leaves {
  std::vector<at::Tensor*> tensors;
  /// Keys and nesting, with a `T` for each tensor, for ranks to compare.
  std::string structure;

  template <typename T>
  void add(T& value) {
    if constexpr (TensorType<T>) {
      structure += value.defined() ? 'T' : '-';
      if (value.defined()) tensors.push_back(&value);
    } else if constexpr (OptionalType<T>) {
      if (value) add(*value);
    } else if constexpr (HasMembers<T>) {
      structure += '(';
      for_each_member(value, [this](auto& member) { this->add(member); });
      structure += ')';
    } else if constexpr (VectorType<T>) {
      if constexpr (!std::is_arithmetic_v<typename T::value_type>) {
        for (auto& item : value) add(item);
      }
    } else if constexpr (OrderedDictType<T>) {
      for (auto& item : value) add_entry(item.key(), item.value());
    } else if constexpr (MapType<T>) {
      std::vector<typename T::value_type*> entries;
      entries.reserve(value.size());
      for (auto& entry : value) entries.push_back(&entry);
      std::ranges::sort(entries,
                        [](auto* left, auto* right) { return left->first < right->first; });
      for (auto* entry : entries) add_entry(entry->first, entry->second);
    }
  }

 private:
  template <typename Key, typename Value>
  void add_entry(const Key& key, Value& value) {
    if constexpr (std::is_arithmetic_v<Key>) {
      structure += std::to_string(key);
    } else if constexpr (std::is_convertible_v<Key, std::string>) {
      structure += key;
    }
    structure += ':';
    add(value);
    structure += ' ';
  }
};

template <typename T>
Leaves leaves_of(T& value) {
  Leaves leaves;
  leaves.add(value);
  return leaves;
}

/// Whether `T` is a tensor, or a container type that can hold one.
template <typename T>
consteval bool holds_tensors() {
  if constexpr (ExampleType<T>) {
    return holds_tensors<typename T::DataType>() || holds_tensors<typename T::TargetType>();
  } else if constexpr (TupleType<T>) {
    return []<size_t... Index>(std::index_sequence<Index...>) {
      return (holds_tensors<std::tuple_element_t<Index, T>>() || ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (OrderedDictType<T>) {
    return holds_tensors<std::remove_cvref_t<decltype(std::declval<T>().front().value())>>();
  } else if constexpr (MapType<T>) {
    return holds_tensors<typename T::mapped_type>();
  } else if constexpr (VectorType<T> || OptionalType<T>) {
    return holds_tensors<typename T::value_type>();
  } else {
    return TensorType<T>;
  }
}

}  // namespace accel::detail
