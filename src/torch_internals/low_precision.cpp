#include "torch_internals/low_precision.hpp"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "torch_internals/interception.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

struct FormTable {
  std::mutex mutex;
  std::unordered_multimap<const void*, const LowPrecisionForm*> by_storage;
  std::atomic<size_t> size = 0;
};

FormTable& form_table() {
  static auto* const table = new FormTable;  // A static model may be destroyed after it.
  return *table;
}

// A cast that the program makes itself must give a tensor that it can keep and write to.
thread_local bool autocast_is_casting = false;

// Stands in the graph where a cast would. The engine converts the gradient to float32, also a
// sparse one, which the backward of a cast cannot.
struct RoundedWeight : torch::autograd::Function<RoundedWeight> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& /*weight*/,
                            const at::Tensor* rounded) {
    context->set_materialize_grads(false);
    return *rounded;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    return {gradients[0], {}};
  }
};

}  // namespace

LowPrecisionForm::LowPrecisionForm(const at::Tensor& weight, at::ScalarType dtype, Readers readers,
                                   at::Tensor rounded)
    : storage_(weight.storage().getWeakStorageImpl()),
      dtype_(dtype),
      readers_(readers),
      rounded_(std::move(rounded)) {
  set_intercepted(weight, true);
  FormTable& table = form_table();
  const std::scoped_lock lock(table.mutex);
  table.by_storage.emplace(storage_identity(weight), this);
  ++table.size;
}

LowPrecisionForm::~LowPrecisionForm() {
  FormTable& table = form_table();
  const std::scoped_lock lock(table.mutex);
  const auto [first, last] = table.by_storage.equal_range(storage_._unsafe_get_target());
  table.by_storage.erase(
      std::ranges::find_if(first, last, [&](const auto& entry) { return entry.second == this; }));
  --table.size;
}

const LowPrecisionForm* LowPrecisionForm::of(const at::Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat) return nullptr;
  FormTable& table = form_table();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.by_storage.find(storage_identity(tensor));
  return found != table.by_storage.end() ? found->second : nullptr;
}

at::Tensor LowPrecisionForm::values_of(const at::Tensor& view) const {
  const bool records = at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled();
  at::Tensor values;
  if (rounded_.defined()) {
    values = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(rounded_.storage()),
                                                      rounded_.key_set(), rounded_.dtype());
    c10::TensorImpl& inside = *values.unsafeGetTensorImpl();
    inside.set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
    // An update changes these values too, which a graph that saved them must notice.
    if (records) inside.set_version_counter(view.unsafeGetTensorImpl()->version_counter());
  } else {
    values = untracked(view).to(dtype_);
  }
  return records && view.requires_grad() ? RoundedWeight::apply(view, &values) : values;
}

bool LowPrecisionForm::answer_cast(Operation& operation) {
  const at::Tensor& source = operation.arguments()[0].toTensor();
  const c10::IValue& dtype = operation.arguments()[1];
  const LowPrecisionForm* form = of(source);
  if (form == nullptr || !form->rounded_.defined()) return false;
  if (dtype.isNone() || dtype.toScalarType() != form->dtype_) return false;
  operation.answer(form->values_of(source));
  return true;
}

struct LowPrecisionForm::Operands {
  /// The device of the weights that have a form, if there are any.
  std::optional<c10::DeviceType> device;
  bool writes_weight = false;
  bool has_rounded = false;
  /// Among the other operands.
  bool has_16_bit = false;
  bool has_wider = false;
};

LowPrecisionForm::Operands LowPrecisionForm::survey(const Operation& operation) {
  Operands found;
  const auto arguments = operation.arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      if (const LowPrecisionForm* form = of(tensor)) {
        found.device = tensor.device().type();
        found.writes_weight |= operation.writes(index);
        found.has_rounded |= form->rounded_.defined();
      } else if (tensor.is_floating_point() && tensor.dim() > 0) {
        (tensor.element_size() == 2 ? found.has_16_bit : found.has_wider) = true;
      }
    });
  }
  return found;
}

void LowPrecisionForm::round_arguments(Operation& operation) {
  for (c10::IValue& value : operation.arguments()) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const LowPrecisionForm* form = of(value.toTensor());
    if (form != nullptr && form->readers_ == Readers::Most)
      value = form->values_of(value.toTensor());
  }
}

bool LowPrecisionForm::offer(Operation& operation) {
  if (form_table().size == 0) return false;
  const std::string_view name = operation.name();
  if (name == "aten::_to_copy") return autocast_is_casting && answer_cast(operation);

  const auto [device, writes_weight, has_rounded, has_16_bit, has_wider] = survey(operation);
  if (!device || writes_weight || !at::autocast::is_autocast_enabled(*device)) return false;

  // TorchScript writes autocast's casts into its graph.
  if (operation.is_autocast() || name == "aten::_autocast_to_reduced_precision") {
    if (!has_rounded || name == "aten::_cudnn_rnn") return false;  // cuDNN reads raw pointers.
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(autocast_is_casting, true)] { autocast_is_casting = outer; });
    operation.pass_on();
    return true;
  }
  if (operation.needs_no_data() || operation.writes(0)) return false;
  if (name == "aten::embedding" && !has_rounded && operation.arguments()[4].toBool()) {
    // To round a sparse table's rows gives the same values, and does not read the whole table.
    const at::ScalarType dtype = of(operation.arguments()[0].toTensor())->dtype_;
    operation.pass_on();
    operation.results()[0] = operation.results()[0].toTensor().to(dtype);
    return true;
  }
  if (name == "aten::embedding" || (has_16_bit && !has_wider)) round_arguments(operation);
  // An operation such as lstm or einsum calls others that autocast acts on.
  if (!has_rounded || !operation.is_composite() || *device != at::kCPU) return false;
  operation.pass_on();
  return true;
}

}  // namespace accel::detail
