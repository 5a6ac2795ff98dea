#include "formats/datum.hpp"

#include <array>
#include <cmath>

#include "base/text.hpp"
#include "formats/limits.hpp"

namespace accel::detail {
namespace {

void for_each_stored(const Datum& datum, const std::function<void(const StoredTensor&)>& visit) {
  if (datum.kind() == Datum::Kind::Tensor) visit(*datum.stored());
  if (!datum.is_container()) return;
  for (const Datum& item : datum.items()) for_each_stored(item, visit);
  if (datum.kind() != Datum::Kind::Dict) return;
  for (const Datum& key : datum.keys()) for_each_stored(key, visit);
}

}  // namespace

Datum Datum::dict(std::initializer_list<std::pair<Datum, Datum>> entries) {
  Datum dict(Kind::Dict, {});
  for (const auto& [key, value] : entries) dict.add(key, value);
  return dict;
}

Datum Datum::other(std::string class_name) {
  Datum datum(std::move(class_name));
  datum.kind_ = Kind::Other;
  return datum;
}

void Datum::add(Datum key, Datum value) {
  keys_.push_back(std::move(key));
  items_.push_back(std::move(value));
}

std::string Datum::describe() const {
  constexpr std::array names{"None",     "a bool", "an integer", "a float", "a string",
                             "a tensor", "a list", "a tuple",    "a dict",  "the Python object "};
  return names.at(static_cast<size_t>(kind_)) + (kind_ == Kind::Other ? printable(text_) : "");
}

void Datum::require(bool holds, std::string_view expected) const {
  if (!holds) throw Malformed("it holds {} where {} belongs", describe(), expected);
}

double Datum::number() const {
  if (kind_ == Kind::Float) return float_;
  if (kind_ == Kind::Integer || kind_ == Kind::Bool) return static_cast<double>(integer_);
  require(kind_ == Kind::Tensor && tensor_->elements == 1, "a number");
  std::string bytes;
  tensor_->stream([&](std::string_view piece) { bytes += piece; });
  ByteReader reader(bytes);
  if (tensor_->type.name == "float32") return reader.number<float>();
  if (tensor_->type.name == "float64") return reader.number<double>();
  require(tensor_->type.name == "int64", "a number");
  return static_cast<double>(reader.number<int64_t>());
}

int64_t Datum::integer() const {
  if (kind_ == Kind::Integer || kind_ == Kind::Bool) return integer_;
  const double value = number();
  require(std::abs(value) < 0x1p63 && value == std::floor(value), "a whole number");
  return static_cast<int64_t>(value);
}

const std::string& Datum::text() const {
  require(kind_ == Kind::Text, "a string");
  return text_;
}

const std::shared_ptr<const TensorBytes>& Datum::tensor() const {
  require(kind_ == Kind::Tensor, "a tensor");
  return tensor_;
}

std::shared_ptr<const StoredTensor> Datum::stored() const {
  auto stored = std::dynamic_pointer_cast<const StoredTensor>(tensor());
  require(stored != nullptr, "a stored tensor");
  return stored;
}

const std::vector<Datum>& Datum::items() const {
  require(is_container(), "a list");
  return items_;
}

const std::vector<Datum>& Datum::keys() const {
  require(kind_ == Kind::Dict, "a dict");
  return keys_;
}

const Datum* Datum::find(std::string_view key) const {
  for (size_t index = keys().size(); index-- > 0;) {
    if (keys_[index].kind_ != Kind::Text || keys_[index].text_ != key) continue;
    return items_[index].is_none() ? nullptr : &items_[index];
  }
  return nullptr;
}

const Datum& Datum::at(std::string_view key) const {
  const Datum* found = find(key);
  if (found == nullptr) throw Malformed("it has no '{}'", key);
  return *found;
}

Datum tuple_of(const Shape& numbers) { return Datum::tuple({numbers.begin(), numbers.end()}); }

Shape shape_of(const Datum& numbers) {
  Shape shape;
  for (const Datum& number : numbers.items()) shape.push_back(number.integer());
  return shape;
}

void require_proportionate(const Datum& datum) {
  int64_t file_bytes = 0;
  for_each_stored(datum, [&](const StoredTensor& tensor) {
    file_bytes = std::max(file_bytes, tensor.file_bytes());
  });
  const int64_t most = file_limits::unpacked_bytes(file_bytes);
  int64_t total = 0;
  for_each_stored(datum, [&](const StoredTensor& tensor) {
    total += tensor.bytes;
    if (total <= most) return;
    throw Malformed("its tensors, such as {}, expand to more than {} bytes, the limit for its size",
                    tensor.describe(), most);
  });
}

}  // namespace accel::detail
