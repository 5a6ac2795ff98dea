// The Python values that `torch.save` files hold.
#pragma once

#include <concepts>

#include "formats/tensor_bytes.hpp"

namespace accel::detail {

/// A Python value, with all that it contains. An accessor throws `Malformed` for the wrong kind.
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

  /// Appends to a list.
  void add(Datum item) { items_.push_back(std::move(item)); }
  /// Adds an entry to a dict, which must not have the key yet.
  void add(Datum key, Datum value);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is_none() const { return kind_ == Kind::None; }
  /// Whether it is a list, a tuple or a dict.
  [[nodiscard]] bool is_container() const { return kind_ >= Kind::List && kind_ <= Kind::Dict; }
  /// Names the kind for a message, as in "a list".
  [[nodiscard]] std::string describe() const;

  /// `number` and `integer` also read a tensor with one element.
  [[nodiscard]] double number() const;
  [[nodiscard]] int64_t integer() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] const std::shared_ptr<const TensorBytes>& tensor() const;
  /// The tensor, which must be one that was read from a file.
  [[nodiscard]] std::shared_ptr<const StoredTensor> stored() const;
  /// The items of a list or tuple, or the values of a dict.
  [[nodiscard]] const std::vector<Datum>& items() const;
  [[nodiscard]] const std::vector<Datum>& keys() const;

  /// Looks a key up in a dict. Returns null if it is absent or its value is None.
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

/// Throws `Malformed` if the tensors of one file need more memory than
/// `file_limits::unpacked_bytes`, as expanded, sparse or repeated ones can. Call it where no model
/// bounds their shapes.
void require_proportionate(const Datum& datum);

}  // namespace accel::detail
