// The simulated GPU's operators. Nearly all run the CPU's kernel on the same memory.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "support/gpu/host_memory.hpp"
#include "support/gpu/recording.hpp"
#include "support/gpu/simulated_gpu.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/streams.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKeySet device_keys(c10::DispatchKey::PrivateUse1);

at::Tensor make_empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                      std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                      std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(simulated_type), device_keys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor make_empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                              std::optional<at::ScalarType> dtype,
                              std::optional<at::Layout> /*layout*/,
                              std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(simulated_type),
                                           device_keys, c10::dtype_or_default(dtype));
}

at::Tensor copied_to(const at::Tensor& values, c10::Device device, std::string_view by) {
  if (!values.defined()) return values;
  auto result = at::empty_like(values, values.options().device(device));
  reach(result, /*writes=*/true, by).copy_(values);
  return result;
}

// Its callers do not need the old contents.
const at::Tensor& give_size(const at::Tensor& tensor, at::IntArrayRef sizes,
                            std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes || format) {
    const auto fresh = at::empty(sizes, tensor.options(), format);
    if (fresh.numel() > tensor.numel()) {
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
      tensor.unsafeGetTensorImpl()->set_storage_offset(0);
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides());
  }
  return tensor;  // NOLINT(*-return-const-ref-from-parameter): the schema of resize_.
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (SimulatedRecording* recording = SimulatedRecording::in_progress()) {
    TORCH_CHECK(!source.is_cpu() && !target.is_cpu(),
                "a copy to or from the host cannot be captured");
    recording->add({target}, [&]() -> std::function<void()> {
      copy_from(source, target, false);
      return [from = detail::untracked(source), to = detail::untracked(target)] {
        copy_from(from, to, false);
      };
    });
    return target;
  }
  const at::Tensor to = reach(target, /*writes=*/true, "a copy");
  const at::Tensor from = reach(source, /*writes=*/false, "a copy");
  if (source.is_cpu() == target.is_cpu()) {
    to.copy_(from);
    return target;
  }
  copy_between_memories(to, from, /*is_to_host=*/target.is_cpu(), non_blocking);
  if (!non_blocking)
    detail::current_stream((source.is_cpu() ? target : source).device()).synchronize();
  return target;
}

// One call of an operator, with CPU tensors in place of the device's.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& handle, Stack& stack) : operation_(handle, {}, stack) {
    const auto arguments = operation_.arguments();
    std::vector<bool> writes(arguments.size());
    for (size_t index = 0; index < arguments.size(); ++index)
      writes[index] = operation_.writes(index);
    for (size_t index = 0; index < arguments.size(); ++index) {
      arguments[index] = map(arguments[index], [&](const at::Tensor& tensor) {
        return to_host(tensor, writes[index]);
      });
    }
  }

  void run(Stack& stack) {
    const c10::OperatorHandle& handle = operation_.handle();
    const bool draws = handle.hasTag(at::Tag::nondeterministic_seeded);
    if (draws) swap_generators();
    handle.callBoxed(stack);
    if (draws) swap_generators();
    for (const auto& [own, reached] : pairs_) {
      if (own.sizes() != reached.sizes()) {  // An empty `out` has been given its size.
        reach(give_size(own, reached.sizes(), {}), /*writes=*/true, operation_.name())
            .copy_(reached);
      }
    }
    for (c10::IValue& result : operation_.results()) {
      if (result.isScalar()) detail::current_stream(device_).synchronize();
      result = map(result, [&](const at::Tensor& tensor) { return from_host(tensor); });
    }
  }

 private:
  c10::IValue map(const c10::IValue& value,
                  c10::function_ref<at::Tensor(const at::Tensor&)> change) {
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index)
      list.set(index, map(list.get(index), change));
    return list;
  }

  at::Tensor to_host(const at::Tensor& tensor, bool writes) {
    if (tensor.is_cpu()) {
      const bool is_index =
          operation_.name().find("index") != std::string_view::npos && !tensor.is_floating_point();
      TORCH_CHECK((tensor.dim() == 0 && !writes) || is_index, operation_.name(),
                  " expected all tensors to be on the same device");
      return tensor;
    }
    device_ = tensor.device();
    return pairs_.emplace_back(tensor, reach(tensor, writes, operation_.name())).second;
  }

  at::Tensor from_host(const at::Tensor& tensor) {
    for (const auto& [own, reached] : pairs_) {
      if (reached.is_same(tensor)) return own;
    }
    return copied_to(tensor, device_, operation_.name());
  }

  void swap_generators() const {
    const detail::GeneratorState host(detail::default_generator(at::kCPU));
    const detail::GeneratorState own(detail::default_generator(device_));
    detail::GeneratorState(host.generator(), own.state()).restore();
    detail::GeneratorState(own.generator(), host.state()).restore();
  }

  detail::Operation operation_;
  c10::Device device_{simulated_type};
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
};

// Tensors in lists too. They keep their place in memory, whatever becomes of the originals.
c10::IValue pinned_down(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined())
    return value.toTensor().is_cpu() ? value : detail::untracked(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index)
    list.set(index, pinned_down(list.get(index)));
  return list;
}

void record_call(SimulatedRecording& recording, const c10::OperatorHandle& handle, Stack& stack) {
  const detail::Operation operation(handle, {}, stack);
  const auto tensors_of = [](std::span<const c10::IValue> values) {
    std::vector<at::Tensor> tensors;
    for (const c10::IValue& value : values)
      detail::for_each_tensor(
          value, [&](const at::Tensor& tensor) { tensors.push_back(detail::untracked(tensor)); });
    return tensors;
  };
  Stack arguments;
  Stack written;
  for (const c10::IValue& argument : operation.arguments()) {
    if (operation.writes(arguments.size())) written.push_back(argument);
    arguments.push_back(argument);
  }
  recording.add(tensors_of(written), [&]() -> std::function<void()> {
    HostCall(handle, stack).run(stack);
    TORCH_CHECK(std::ranges::none_of(operation.results(), &c10::IValue::isScalar),
                "a wait for the GPU cannot be captured");
    std::ranges::transform(arguments, arguments.begin(), pinned_down);
    return [=, places = tensors_of(operation.results())] {
      Stack again = arguments;
      HostCall(handle, again).run(again);
      const auto results = tensors_of(again);
      for (size_t index = 0; index < places.size(); ++index) {
        if (!results[index].is_alias_of(places[index]))
          copy_from(results[index], places[index], false);
      }
    };
  });
}

void run_on_host(const c10::OperatorHandle& handle, Stack* stack) {
  const auto& arguments = handle.schema().arguments();
  const c10::AliasInfo* alias = arguments.empty() ? nullptr : arguments[0].alias_info();
  const std::string& name = handle.schema().name();
  if ((alias != nullptr && !alias->isWrite()) || name == "aten::set_" ||
      name == "aten::is_set_to") {
    return handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // No data.
  }
  if (SimulatedRecording* recording = SimulatedRecording::in_progress())
    return record_call(*recording, handle, *stack);
  HostCall(handle, *stack).run(*stack);
}

// The gates come in the order input, forget, cell, output.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(
    const at::Tensor& from_input, const at::Tensor& from_hidden, const at::Tensor& cell,
    const std::optional<at::Tensor>& input_bias, const std::optional<at::Tensor>& hidden_bias) {
  auto sum = from_input + from_hidden;
  for (const auto& bias : {input_bias, hidden_bias}) {
    if (bias && bias->defined()) sum = sum + *bias;
  }
  const auto gates = sum.chunk(4, 1);
  const auto next = (gates[1].sigmoid() * cell) + (gates[0].sigmoid() * gates[2].tanh());
  return {gates[3].sigmoid() * next.tanh(), next, sum};
}

torch::Library& library_for(const char* space, c10::DispatchKey key) {
  static auto* const libraries = new std::list<torch::Library>;  // Destroying one undoes it.
  return libraries->emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_autocast() {
  library_for("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  torch::Library& m =
      library_for("aten", c10::DispatchKey::AutocastPrivateUse1);  // The macros' name.
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}

}  // namespace

void register_simulated_kernels() {
  const auto on_host = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  library_for("_", c10::DispatchKey::PrivateUse1).fallback(on_host());
  torch::Library& own = library_for("aten", c10::DispatchKey::PrivateUse1);
  own.impl("empty.memory_format", make_empty);
  own.impl("empty_strided", make_empty_strided);
  own.impl("resize_", give_size);
  own.impl("_copy_from", copy_from);
  // LibTorch's kernels for all devices would not come to the fallback with these.
  for (const char* name : {"convolution", "convolution_backward", "mse_loss", "native_layer_norm",
                           "native_group_norm"}) {
    own.impl(name, on_host());
  }
  library_for("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("_thnn_fused_lstm_cell", lstm_cell);
  // So that set_data() and Module::to() can move a tensor, as they can to CUDA.
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    library_for("aten", key)
        .impl("_has_compatible_shallow_copy_type",
              [](const at::Tensor&, const at::Tensor&) { return true; });
  }
  register_autocast();
}

}  // namespace accel::tests
