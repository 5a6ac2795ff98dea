#include "torch_internals/empty_tensors.hpp"

#include <ATen/Functions.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <span>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// A key above autograd that LibTorch leaves free.
constexpr auto empty_batch_key = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

// A guard such as InferenceMode may bring the key back after the last mode has ended.
std::atomic<int> empty_batch_modes = 0;

bool is_empty_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().numel() == 0;
}

int64_t product_of_positive(at::IntArrayRef sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) product *= std::max<int64_t>(size, 1);
  return product;
}

// Replaces the -1 in a shape that also has a 0.
void infer_size(at::IntArrayRef from, c10::IValue& shape) {
  std::vector<int64_t> sizes = shape.toIntVector();
  const auto free = std::ranges::find(sizes, -1);
  if (free == sizes.end() || std::ranges::count(sizes, 0) == 0) return;
  *free = std::max<int64_t>(product_of_positive(from) / product_of_positive(sizes), 1);
  shape = sizes;
}

bool divides_zero(std::string_view name, std::span<const c10::IValue> arguments) {
  if (name != "aten::div" || !arguments[0].isTensor()) return false;
  const at::Tensor& numerator = arguments[0].toTensor();
  return numerator.dim() == 0 && !numerator.is_nonzero();
}

void replace_nan(std::span<const c10::IValue> results) {
  for (const c10::IValue& result : results) {
    if (!result.isTensor()) continue;
    const at::Tensor& tensor = result.toTensor();
    if (tensor.defined() && tensor.is_floating_point() && tensor.numel() > 0 &&
        tensor.layout() == at::kStrided) {
      untracked(tensor).masked_fill_(tensor.isnan(), 0);
    }
  }
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts,
                             [&](auto part) { return name.find(part) != std::string_view::npos; });
}

void empty_batch_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const auto run = [&] {
    handle.redispatchBoxed(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, empty_batch_key), stack);
  };
  const c10::FunctionSchema& schema = handle.schema();
  const std::string& name = schema.name();
  const auto arguments = std::span(*stack).last(schema.arguments().size());
  if (empty_batch_modes == 0 ||
      (std::ranges::none_of(arguments, is_empty_tensor) && !divides_zero(name, arguments))) {
    return run();
  }
  if ((name == "aten::view" || name == "aten::reshape") && arguments[1].isIntList()) {
    infer_size(arguments[0].toTensor().sizes(), arguments[1]);
  } else if ((name == "aten::max" || name == "aten::min") && arguments.size() == 1) {
    const at::Tensor& input = arguments[0].toTensor();
    arguments[0] = input.sum(input.scalar_type());
  }
  try {
    run();
  } catch (const c10::Error& error) {
    fail(
        "this rank's batch is empty, since the epoch's last samples did not reach it, and {} "
        "refuses that: {}. Set the DataLoader's even_batches to true, which gives such a rank "
        "samples that count for nothing.",
        name, error.what_without_backtrace());
  }
  if (is_among(name, {"mean", "loss", "entropy", "div", "var", "std", "median"}))
    replace_nan(std::span(*stack).last(schema.returns().size()));
}

}  // namespace

EmptyBatchMode::EmptyBatchMode() {
  [[maybe_unused]] static const auto& library =
      (new torch::Library(torch::Library::IMPL, "_", empty_batch_key, __FILE__, __LINE__))
          ->fallback(torch::CppFunction::makeFromBoxedFunction<&empty_batch_kernel>());
  ++empty_batch_modes;
  c10::impl::tls_set_dispatch_key_included(empty_batch_key, true);
}

EmptyBatchMode::~EmptyBatchMode() {
  if (--empty_batch_modes == 0) c10::impl::tls_set_dispatch_key_included(empty_batch_key, false);
}

}  // namespace accel::detail
