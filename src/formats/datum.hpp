// Plain data as Python has it.
#pragma once

#include <concepts>

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// A tree of values. What reads it throws `Malformed` on finding another kind than it asked for.
class Datum {
 public:
  /// `Other` is an object that could only have been rebuilt by running code.
  enum class Kind : std::uint8_t {
    None,
    Bool,
    Integer,
    Float,
    Text,
    Tensor,
    List,
    Tuple,
    Dict,
    Other
  };

  Datum() = default;
  Datum(std::same_as<bool> auto value) : kind_(Kind::Bool), integer_(value ? 1 : 0) {}
  Datum(std::signed_integral auto value) : kind_(Kind::Integer), integer_(value) {}
  Datum(double value) : kind_(Kind::Float), float_(value) {}
  Datum(std::string value) : kind_(Kind::Text), text_(std::move(value)) {}
  Datum(const char* value) : Datum(std::string(value)) {}
  template <std::derived_from<TensorBytes> Tensor>
  Datum(std::shared_ptr<Tensor> value) : kind_(Kind::Tensor), tensor_(std::move(value)) {}

  static Datum list(std::vector<Datum> items = {}) { return {Kind::List, std::move(items)}; }
  static Datum tuple(std::vector<Datum> items) { return {Kind::Tuple, std::move(items)}; }
  static Datum dict(std::initializer_list<std::pair<Datum, Datum>> entries = {});
  static Datum other(std::string class_name);

  /// To a list.
  void add(Datum item) { items_.push_back(std::move(item)); }
  /// To a dict that lacks the key.
  void add(Datum key, Datum value);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is_none() const { return kind_ == Kind::None; }
  /// "a list", for messages.
  [[nodiscard]] std::string describe() const;

  /// These take any number, also in a tensor of one element.
  [[nodiscard]] double number() const;
  [[nodiscard]] int64_t integer() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] const std::shared_ptr<const TensorBytes>& tensor() const;
  /// Of a tensor that was read from a file.
  [[nodiscard]] std::shared_ptr<const StoredTensor> stored() const;
  /// Of a list or tuple, or the values of a dict.
  [[nodiscard]] const std::vector<Datum>& items() const;
  [[nodiscard]] const std::vector<Datum>& keys() const;

  /// Null if the key is absent or stands for None.
  [[nodiscard]] const Datum* find(std::string_view key) const;
  [[nodiscard]] const Datum& at(std::string_view key) const;

 private:
  Datum(Kind kind, std::vector<Datum> items) : kind_(kind), items_(std::move(items)) {}
  void require(bool holds, std::string_view expected) const;

  Kind kind_ = Kind::None;
  int64_t integer_ = 0;
  double float_ = 0;
  std::string text_;
  std::shared_ptr<const TensorBytes> tensor_;
  std::vector<Datum> items_;
  std::vector<Datum> keys_;
};

Datum tuple_of(const Shape& numbers);
Shape shape_of(const Datum& numbers);

/// For tensors of one file that are read whole, with no model to bound their shapes. Throws
/// `Malformed` if they need more than `file_limits::unpacked_bytes`, as a few bytes can that are
/// expanded, sparse or referred to many times.
void require_proportionate(const Datum& datum);

}  // namespace accel::detail
