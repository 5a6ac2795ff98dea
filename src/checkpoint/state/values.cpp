#include "checkpoint/state/values.hpp"

#include <ATen/ops/empty.h>

#include "checkpoint/state/tensor_layouts.hpp"
#include "torch_internals/archives.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using c10::IValue;
using Kind = Datum::Kind;

// A list gets its type back from its items. For one that has none, this key gives the type.
constexpr const char* empty_list_key = "accel.empty_list";
// Marks an undefined tensor, which LBFGS keeps in a list.
constexpr const char* undefined_key = "accel.undefined_tensor";

std::vector<c10::TypePtr> item_types() {
  return {c10::IntType::get(), c10::FloatType::get(), c10::BoolType::get(), c10::StringType::get(),
          c10::TensorType::get()};
}

template <typename Values>
std::vector<Datum> from_values(const Values& values, Snapshot& snapshot, int depth) {
  std::vector<Datum> items;
  items.reserve(values.size());
  for (const IValue& value : values) items.push_back(value_to_datum(value, snapshot, depth + 1));
  return items;
}

Datum from_list(const c10::impl::GenericList& list, Snapshot& snapshot, int depth) {
  for (const auto& type : list.empty() ? item_types() : std::vector<c10::TypePtr>()) {
    if (*type == *list.elementType()) return Datum::dict({{empty_list_key, type->str()}});
  }
  return Datum::list(from_values(list.vec(), snapshot, depth));
}

IValue to_value(const Datum& datum);

std::vector<IValue> to_values(const std::vector<Datum>& items) {
  std::vector<IValue> values;
  values.reserve(items.size());
  for (const Datum& item : items) values.push_back(to_value(item));
  return values;
}

c10::TypePtr common_type(const std::vector<IValue>& values) {
  for (const auto& type : values.empty() ? std::vector<c10::TypePtr>() : item_types()) {
    const auto has_type = [&](const IValue& value) {
      return value.isTensor() ? type->kind() == c10::TypeKind::TensorType : *value.type() == *type;
    };
    if (std::ranges::all_of(values, has_type)) return type;
  }
  return c10::AnyType::get();
}

IValue to_list(const Datum& datum) {
  const auto values = to_values(datum.items());
  const c10::impl::GenericList list(common_type(values));
  for (const IValue& value : values) list.push_back(value);
  return list;
}

IValue to_dict(const Datum& datum) {
  if (datum.find(undefined_key) != nullptr) return at::Tensor();
  for (const auto& type : item_types()) {
    const Datum* name = datum.find(empty_list_key);
    if (name != nullptr && name->text() == type->str()) return c10::impl::GenericList(type);
  }
  for (const Datum& key : datum.keys()) {
    if (key.is_none() || key.kind() > Kind::Tensor)
      throw Malformed("it has {} as a key", key.describe());
  }
  const auto keys = to_values(datum.keys());
  const auto values = to_values(datum.items());
  const c10::impl::GenericDict dict(common_type(keys), common_type(values));
  for (size_t index = 0; index < keys.size(); ++index)
    dict.insert_or_assign(keys[index], values[index]);
  return dict;
}

IValue to_value(const Datum& datum) {
  switch (datum.kind()) {
    case Kind::None:
      return {};
    case Kind::Bool:
      return datum.integer() != 0;
    case Kind::Integer:
      return datum.integer();
    case Kind::Float:
      return datum.number();
    case Kind::Text:
      return datum.text();
    case Kind::Tensor:
      return read_tensor(*datum.stored());
    case Kind::Tuple:
      return c10::ivalue::Tuple::create(to_values(datum.items()));
    case Kind::List:
      return to_list(datum);
    case Kind::Dict:
      return to_dict(datum);
    default:
      throw Malformed("it holds {}, which only running code could rebuild", datum.describe());
  }
}

}  // namespace

void read_into(const at::Tensor& target, const StoredTensor& stored, Range elements,
               const Shape& order) {
  if (elements.size() == 0) return;
  if (stored.sparse) {
    target.copy_(read_sparse_as_dense(stored, order).slice(0, elements.begin, elements.end));
    return;
  }
  const auto dtype = scalar_type(stored.type);
  const bool is_direct = target.scalar_type() == dtype && target.is_cpu();
  const at::Tensor memory = is_direct ? target : at::empty({elements.size()}, dtype);
  stored.read(elements, order, static_cast<char*>(memory.data_ptr()));
  if (!is_direct) target.copy_(memory);
}

at::Tensor read_tensor(const StoredTensor& stored) {
  auto tensor = at::empty(stored.shape, scalar_type(stored.type));
  read_into(tensor.view(-1), stored, {.end = stored.elements}, row_major(stored.shape));
  return tensor;
}

Datum to_datum(const StateDict& state, Snapshot& snapshot) {
  Datum dict = Datum::dict();
  for (const auto& [name, value] : state) dict.add(name, value_to_datum(value, snapshot));
  return dict;
}

Datum to_datum(torch::serialize::OutputArchive& archive, Snapshot& snapshot) {
  return value_to_datum(archive_as_dict(archive), snapshot);
}

Datum value_to_datum(const IValue& value, Snapshot& snapshot, int depth) {
  // This ends a list that holds itself. The reader's own limit is tested when the file is written.
  constexpr int deepest = 64;
  if (depth > deepest) fail("cannot store state that is nested more than {} deep", deepest);
  if (value.isNone()) return {};
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isTensor() && !value.toTensor().defined()) return Datum::dict({{undefined_key, true}});
  if (value.isTensor()) return snapshot.hold(value.toTensor());
  if (value.isTuple())
    return Datum::tuple(from_values(value.toTupleRef().elements(), snapshot, depth));
  if (value.isList()) return from_list(value.toList(), snapshot, depth);
  if (!value.isGenericDict()) {
    fail(
        "a checkpoint holds numbers, strings and tensors, alone or in lists, tuples and dicts, but "
        "was given {}",
        value.tagKind());
  }
  Datum dict = Datum::dict();
  for (const auto& entry : value.toGenericDict()) {
    dict.add(value_to_datum(entry.key(), snapshot, depth + 1),
             value_to_datum(entry.value(), snapshot, depth + 1));
  }
  return dict;
}

IValue datum_to_entries(const Datum& datum) {
  const c10::impl::GenericDict entries(c10::StringType::get(), c10::AnyType::get());
  for (size_t index = 0; index < datum.keys().size(); ++index)
    entries.insert(datum.keys()[index].text(), to_value(datum.items()[index]));
  return entries;
}

StateDict to_state_dict(const Datum& datum) {
  StateDict state;
  for (size_t index = 0; index < datum.keys().size(); ++index) {
    state[datum.keys()[index].text()] = to_value(datum.items()[index]);
  }
  return state;
}

std::shared_ptr<torch::serialize::InputArchive> to_archive(const Datum& datum, c10::Device device) {
  return dict_as_archive(datum_to_entries(datum).toGenericDict(), device);
}

}  // namespace accel::detail
