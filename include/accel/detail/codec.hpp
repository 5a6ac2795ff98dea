// Serialises values for other ranks of the same program. This is not a storage format.
#pragma once

#include <accel/detail/traits.hpp>

#include <string>
#include <string_view>

namespace accel::detail {

template <typename T>
concept PlainBytes = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> &&
                     !requires(T view) { view.data() + view.size(); };

/// Whether `encode` takes a `T`. `Outer` lists the enclosing types, to stop at a recursive type.
template <typename T, typename... Outer>
consteval bool is_encodable() {
  if constexpr (TensorType<T> || std::same_as<T, std::string> || (std::same_as<T, Outer> || ...)) {
    return true;
  } else if constexpr (HasMembers<T>) {
    return []<typename... Members>(std::type_identity<std::tuple<Members&...>>) {
      return (is_encodable<std::remove_const_t<Members>, T, Outer...>() && ...);
    }(std::type_identity<decltype(members_of(std::declval<T&>()))>());
  } else if constexpr (MapType<T>) {
    return is_encodable<typename T::key_type>() &&
           is_encodable<typename T::mapped_type, Outer...>();
  } else if constexpr (VectorType<T> || OptionalType<T>) {
    return is_encodable<typename T::value_type, Outer...>();
  } else {
    return PlainBytes<T>;
  }
}

class Encoder {
 public:
  explicit Encoder(std::string& bytes) : bytes_(bytes) {}

  template <typename T>
  void put(const T& value) {
    if constexpr (TensorType<T>) {
      put_tensor(value);
    } else if constexpr (HasMembers<T>) {
      for_each_member(value, [this](const auto& member) { this->put(member); });
    } else if constexpr (OptionalType<T>) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (std::same_as<T, std::string>) {
      put(value.size());
      bytes_ += value;
    } else if constexpr (VectorType<T> || MapType<T>) {
      put(value.size());
      for (const typename T::value_type& item : value) put(item);
    } else {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
  }

 private:
  void put_tensor(const at::Tensor& tensor);

  std::string& bytes_;
};

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <typename T>
  T get() {
    T value{};
    if constexpr (TensorType<T>) {
      value = get_tensor();
    } else if constexpr (HasMembers<T>) {
      for_each_member(value,
                      [this]<typename Member>(Member& member) { member = this->get<Member>(); });
    } else if constexpr (OptionalType<T>) {
      if (get<bool>()) value = get<typename T::value_type>();
    } else if constexpr (std::same_as<T, std::string>) {
      value = take(get<size_t>());
    } else if constexpr (MapType<T>) {
      for (auto left = get<size_t>(); left > 0; --left) {
        value.insert(get<std::pair<typename T::key_type, typename T::mapped_type>>());
      }
    } else if constexpr (VectorType<T>) {
      for (auto left = get<size_t>(); left > 0; --left) {
        value.push_back(get<typename T::value_type>());
      }
    } else {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    }
    return value;
  }

 private:
  std::string_view take(size_t count);
  at::Tensor get_tensor();

  std::string_view rest_;
};

template <typename T>
std::string encode(const T& value) {
  static_assert(
      is_encodable<T>(),
      "accel sends numbers, std::string and tensors between ranks, alone or in vectors, maps, "
      "tuples, optionals, Examples and structs of up to 8 public fields");
  std::string bytes;
  Encoder(bytes).put(value);
  return bytes;
}

template <typename T>
T decode(std::string_view bytes) {
  return Decoder(bytes).get<T>();
}

}  // namespace accel::detail
