#include "trace/result_forms.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

bool has_shape_from_values(const Operation& operation) {
  const c10::OperatorHandle& handle = operation.handle();
  const auto arguments = operation.arguments();
  if (operation.name() == "aten::index") {
    bool has_mask = false;
    for_each_tensor(arguments[1], [&](const at::Tensor& index) {
      has_mask = has_mask || index.element_size() == 1;
    });
    return has_mask;
  }
  // These lack a tag. cuDNN's recurrent layers take their sizes as plain numbers.
  for (const c10::Argument& declared : handle.schema().arguments()) {
    if (declared.type()->kind() == c10::TypeKind::ListType) continue;
    const std::string& name = declared.name();
    if (name == "batch_sizes" || name.ends_with("lengths") || name.starts_with("tensor_indices"))
      return true;
  }
  return handle.hasTag(at::Tag::dynamic_output_shape) || operation.name() == "aten::item" ||
         handle.hasTag(at::Tag::data_dependent_output);
}

// Looks at an operator, and at those that it is composed of.
class ValueWatch final : public Interceptor {
 public:
  explicit ValueWatch(bool& found) : found_(found) {}

  void handle(Operation& operation) override {
    // It reads values only to check them.
    if (operation.name() == "aten::one_hot" && operation.arguments()[1].toInt() > 0)
      return operation.pass_on();
    found_ = found_ || has_shape_from_values(operation);
    std::optional<ValueWatch> inner;
    if (operation.is_composite()) inner.emplace(found_);
    operation.pass_on();
  }

 private:
  bool& found_;
};

c10::IValue filled_like(const c10::IValue& value, int number) {
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index)
      list.set(index, filled_like(list.get(index), number));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const at::Tensor& like = value.toTensor();
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) return value;
  const auto elements = at::detail::computeStorageNbytes(like.sizes(), like.strides(), 1);
  const at::Tensor memory = at::full({static_cast<int64_t>(elements)}, number, like.options());
  const at::AutoGradMode as_given(true);
  // It must be no leaf, since the operator may write to it.
  if (like.requires_grad()) memory.add_(at::zeros({}, like.options()).requires_grad_());
  return memory.as_strided(like.sizes(), like.strides());
}

std::optional<ResultForm> form_of_result(const c10::IValue& result,
                                         std::span<const c10::IValue> arguments) {
  if (!result.isTensor()) return std::nullopt;
  const at::Tensor& tensor = result.toTensor();
  if (!tensor.defined()) return ResultForm();
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() ||
      tensor.is_conj() || tensor.is_neg())
    return std::nullopt;
  ResultForm found{.form = TensorForm::of(tensor)};
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (arguments[index].isTensor() && arguments[index].toTensor().defined() &&
        tensor.is_alias_of(arguments[index].toTensor()))
      found.alias_of = index;
  }
  return found;
}

std::optional<ResultForms> try_on(const Operation& operation, int number) try {
  const WithoutInterceptors unseen;
  std::vector<GeneratorState> generators{GeneratorState(default_generator(at::kCPU))};
  std::vector<c10::IValue> arguments;
  for (const c10::IValue& argument : operation.arguments()) {
    arguments.push_back(filled_like(argument, number));
    if (argument.isGenerator()) generators.emplace_back(argument.toGenerator());
    if (argument.isDevice()) generators.emplace_back(default_generator(argument.toDevice()));
    if (argument.isTensor() && argument.toTensor().defined() && !argument.toTensor().is_cpu())
      generators.emplace_back(default_generator(argument.toTensor().device()));
  }
  const auto restore =
      c10::make_scope_exit([&] { std::ranges::for_each(generators, &GeneratorState::restore); });
  // An enclosing checkpoint() region must not count what this saves.
  const SavedTensorScope unsaved([](const at::Tensor&) { return [] { return at::Tensor(); }; });
  bool reads_values = false;
  std::vector<c10::IValue> results = arguments;
  {
    const ValueWatch watch(reads_values);
    operation.handle().callBoxed(results);
  }
  if (reads_values) return std::nullopt;
  ResultForms forms;
  for (const c10::IValue& result : results) {
    auto& own = forms.emplace_back();
    for (const c10::IValue& item : result.isList() ? result.toListRef() : c10::ArrayRef(result)) {
      const auto form = form_of_result(item, arguments);
      if (!form) return std::nullopt;
      own.push_back(*form);
    }
  }
  return forms;
} catch (const c10::Error&) {
  return std::nullopt;
} catch (const std::runtime_error&) {
  return std::nullopt;
}

void append_argument(std::string& key, const c10::IValue& value, bool is_pointwise) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    key += tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 'w' : 't';
    append_form(key, TensorForm::of(tensor));
    append_number(key, at::autocast::is_autocast_enabled(tensor.is_cpu() ? at::kCPU : at::kCUDA));
  } else if (value.isList()) {
    key += '[';
    for (const c10::IValue& item : value.toListRef()) append_argument(key, item, is_pointwise);
    key += ']';
  } else if (value.isInt() || value.isBool()) {
    key += value.isInt() ? 'i' : 'b';
    append_number(key, value.toScalar().toLong());
  } else if (value.isDouble()) {
    key += 'd';
    append_number(key, is_pointwise ? 0 : value.toDouble());
  } else {
    key += value.isString() || value.isDevice() ? c10::str(value) : value.tagKind();
  }
}

}  // namespace

void append_form(std::string& key, const TensorForm& form) {
  append_number(key, form.sizes.size());
  for (const int64_t size : form.sizes) append_number(key, size);
  for (const int64_t stride : form.strides) append_number(key, stride);
  append_number(key, form.dtype);
  append_number(key, form.device.type());
  append_number(key, form.requires_grad);
}

const ResultForms* ResultFormCache::find(const Operation& operation) {
  constexpr size_t most_known = 1 << 14;
  std::string key;
  append_number(key, &operation.handle().schema());
  append_number(key, at::GradMode::is_enabled());
  for (const auto device : {at::kCPU, at::kCUDA})
    append_number(key, AutocastState::current(device).dtype);
  const bool is_pointwise = operation.handle().hasTag(at::Tag::pointwise);
  for (const c10::IValue& argument : operation.arguments())
    append_argument(key, argument, is_pointwise);

  if (known_.size() >= most_known) known_.clear();
  const auto [entry, is_new] = known_.try_emplace(std::move(key));
  std::optional<ResultForms>& forms = entry->second;
  // Zeros are valid indices, and ones are valid divisors and weights.
  for (int number = 0; is_new && !forms && number < 2; ++number) forms = try_on(operation, number);
  return forms ? &*forms : nullptr;
}

}  // namespace accel::detail
