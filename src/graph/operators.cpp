#include "graph/operators.hpp"

#include <ATen/ScalarOps.h>

#include <algorithm>
#include <array>

#include "base/report.hpp"
#include "base/text.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

c10::IValue resolve_enumerator(const Enumerator& constant, const Retargeting& target) {
  static const std::map<std::string_view, c10::IValue> by_name{
      {"strided", at::kStrided},
      {"sparse_coo", at::kSparse},
      {"sparse_csr", at::kSparseCsr},
      {"sparse_csc", at::kSparseCsc},
      {"sparse_bsr", at::kSparseBsr},
      {"sparse_bsc", at::kSparseBsc},
      {"contiguous_format", at::MemoryFormat::Contiguous},
      {"channels_last", at::MemoryFormat::ChannelsLast},
      {"channels_last_3d", at::MemoryFormat::ChannelsLast3d},
      {"preserve_format", at::MemoryFormat::Preserve}};
  if (constant.kind == Enumerator::Kind::Device)
    return constant.name == target.recorded_device ? target.device : c10::Device(constant.name);
  if (constant.kind != Enumerator::Kind::Dtype) return by_name.at(constant.name);
  const at::ScalarType dtype = dtype_named(constant.name);
  return dtype == target.recorded_dtype && !target.narrows() ? target.dtype : dtype;
}

c10::IValue convert_list(const c10::IValue& value, const c10::TypePtr& element, int32_t length) {
  // The dispatcher takes a list of plain integers for one of symbolic integers.
  const bool holds_integers = element->kind() == c10::TypeKind::SymIntType;
  const c10::impl::GenericList list(holds_integers ? c10::IntType::get() : element);
  const auto items = value.isList() ? value.toListRef().vec() : std::vector(length, value);
  list.reserve(items.size());
  for (const c10::IValue& item : items) list.push_back(convert(item, element, 0));
  return list;
}

}  // namespace

std::optional<c10::OperatorHandle> find_operator(std::string_view target) {
  const size_t dot = std::min(target.find('.'), target.size());
  return c10::Dispatcher::singleton().findSchema(
      {std::string(target.substr(0, dot)),
       std::string(target.substr(std::min(dot + 1, target.size())))});
}

bool is_allowed(const c10::OperatorHandle& handle, std::span<const std::string> trusted) {
  // These read files, print, or give a tensor other memory.
  constexpr std::array<std::string_view, 7> refused{
      "aten::from_file", "aten::_print",    "aten::_functional_print", "aten::set_",
      "aten::set_data",  "aten::_backward", "aten::_reshape_alias"};
  const std::string& name = handle.schema().name();
  const std::string space = name.substr(0, name.find("::"));
  if (space != "aten") return std::ranges::count(trusted, space) > 0;
  const auto takes_path = [](const c10::Argument& argument) {
    return argument.name().find("file") != std::string::npos ||
           argument.name().ends_with("path_name");
  };
  return std::ranges::count(refused, name) == 0 &&
         std::ranges::none_of(handle.schema().arguments(), takes_path);
}

bool draws_numbers(const Node& node) {
  const auto is_off = [&](const char* name) {
    const Argument* given = node.input(name);
    return given != nullptr && ((given->as<bool>() != nullptr && !*given->as<bool>()) ||
                                (given->as<double>() != nullptr && *given->as<double>() == 0));
  };
  if (node.target == "aten::scaled_dot_product_attention" || node.target == "accel::attention")
    return node.input("dropout_p") != nullptr && !is_off("dropout_p");
  const auto handle = find_operator(node.target);
  return handle && handle->hasTag(at::Tag::nondeterministic_seeded) && !is_off("train") &&
         !is_off("p");
}

at::ScalarType dtype_named(std::string_view name) {
  static const auto dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(std::string(name));
  if (found == dtypes.end()) fail("this LibTorch has no dtype {}", printable(name));
  return found->second;
}

c10::IValue resolve(const Argument& argument, std::span<const c10::IValue> values,
                    const Retargeting& target) {
  return std::visit(
      [&]<typename Held>(const Held& held) -> c10::IValue {
        if constexpr (std::same_as<Held, ValueId>) {
          return values[held.index];
        } else if constexpr (std::same_as<Held, Enumerator>) {
          return resolve_enumerator(held, target);
        } else if constexpr (std::same_as<Held, Argument::List>) {
          const c10::impl::GenericList list(c10::AnyType::get());
          for (const Argument& item : held) list.push_back(resolve(item, values, target));
          return list;
        } else if constexpr (std::same_as<Held, std::complex<double>>) {
          return c10::complex<double>(held);
        } else if constexpr (std::same_as<Held, std::monostate> ||
                             std::same_as<Held, Argument::Subgraph> ||
                             std::same_as<Held, std::shared_ptr<const Closure>>) {
          return {};
        } else {
          return held;
        }
      },
      argument.held);
}

c10::IValue convert(c10::IValue value, const c10::TypePtr& type, int32_t length) {
  using enum c10::TypeKind;
  switch (type->kind()) {
    case OptionalType:
      return value.isNone() ? value : convert(std::move(value), type->containedType(0), length);
    case ListType:
      if (value.isList() || length > 0) return convert_list(value, type->containedType(0), length);
      break;
    case TensorType:
      if (value.isTensor()) return value;
      if (value.isScalar()) return at::native::wrapped_scalar_tensor(value.toScalar());
      break;
    case FloatType:
    case SymFloatType:
      if (value.isScalar()) return value.toScalar().toDouble();
      break;
    case IntType:
    case SymIntType:
      if (value.isInt() || value.isBool()) return value.toScalar().toLong();
      break;
    case BoolType:
    case SymBoolType:
      if (value.isInt() || value.isBool()) return value.toScalar().toBool();
      break;
    default:
      if (value.type()->isSubtypeOf(*type) || (type->kind() == NumberType && value.isBool()))
        return value;
  }
  fail("it needs a {}, but is given a {}", type->str(), value.tagKind());
}

}  // namespace accel::detail
