#include "weights/deferred_init.hpp"

#include <ATen/Functions.h>

#include <algorithm>
#include <map>
#include <optional>

#include "base/report.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Smaller tensors are made at once: programs often read them through pointers.
constexpr int64_t least_deferred_elements = 4096;

thread_local int open_scopes = 0;

// Makes the contents of one storage. It never changes: a write gives the storage a longer recipe.
struct Recipe {
  // An argument that is a view of another recipe's storage.
  struct Operand {
    size_t argument = 0;
    std::shared_ptr<const Recipe> contents;
    at::Tensor shape;  // On the meta device.
  };

  // Returns a tensor over new memory.
  [[nodiscard]] at::Tensor run() const {
    torch::jit::Stack stack = arguments;
    std::map<const Recipe*, at::Tensor> made;
    for (const auto& [argument, contents, shape] : operands) {
      at::Tensor& whole = made[contents.get()];
      if (!whole.defined()) whole = contents->run();
      stack[argument] =
          at::empty({0}, whole.options().dtype(shape.dtype()))
              .set_(whole.storage(), shape.storage_offset(), shape.sizes(), shape.strides());
    }
    std::optional<ScopedGlobalSeed> seeded;
    if (seed) seeded.emplace(*seed);
    call(stack);
    return stack.back().toTensor();
  }

  std::function<void(torch::jit::Stack&)> call;
  torch::jit::Stack arguments{};
  std::vector<Operand> operands{};
  std::optional<uint64_t> seed{};
};

class Deferred final : public StorageGuard {
 public:
  explicit Deferred(std::shared_ptr<const Recipe> recipe)
      : StorageGuard(
            "this tensor has no memory yet, since it was made under init_empty_weights() or "
            "belongs to "
            "an ExportedModel. Prepare its model first, or use it in any operation."),
        recipe_(std::move(recipe)) {}

  [[nodiscard]] const std::shared_ptr<const Recipe>& recipe() const { return recipe_; }

  bool intercept(Operation& operation) override;

  void open(bool /*writes*/) override {
    if (!recipe_) return;  // An operation may have several views of one storage.
    const WithoutInterceptors unseen;
    const at::NoGradGuard no_gradients;
    const auto plain = suspend_autocast(at::kCPU);
    adopt_memory_of(recipe_->run());
    recipe_.reset();
  }

  void make_plain(const at::Tensor& leaf) override {
    open(/*writes=*/false);
    set_intercepted(leaf, false);
  }

 private:
  std::shared_ptr<const Recipe> recipe_;
};

std::shared_ptr<Deferred> deferred_of(const at::Tensor& tensor) {
  return std::dynamic_pointer_cast<Deferred>(guard_of(tensor));
}

at::Tensor shape_of(const at::Tensor& tensor) {
  const auto elements = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  return at::empty({elements}, tensor.options().device(at::kMeta))
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

// Whether it has one result, a tensor, and its tensor arguments are single, and plain or deferred.
bool is_simple(const Operation& operation) {
  const auto& results = operation.handle().schema().returns();
  if (results.size() != 1 || results[0].type()->kind() != c10::TypeKind::TensorType) return false;
  return std::ranges::all_of(operation.arguments(), [](const c10::IValue& value) {
    bool simple = !value.isStorage();
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      simple = simple && value.isTensor() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
               !tensor.is_conj() && !tensor.is_neg() && (!guard_of(tensor) || deferred_of(tensor));
    });
    return simple;
  });
}

std::shared_ptr<const Recipe> record(const Operation& operation) {
  auto recipe = std::make_shared<Recipe>(
      Recipe{.call = [handle = operation.handle()](auto& stack) { handle.callBoxed(stack); }});
  std::optional<at::Generator> generator;
  for (const c10::IValue& value : operation.arguments()) {
    c10::IValue& kept = recipe->arguments.emplace_back(value);
    if (value.isGenerator()) generator = std::exchange(kept, {}).toGenerator();
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (const auto deferred = deferred_of(tensor)) {
      recipe->operands.push_back(
          {recipe->arguments.size() - 1, deferred->recipe(), shape_of(tensor)});
      kept = {};
    } else {
      kept = untracked(tensor).clone();
    }
  }
  if (operation.handle().hasTag(at::Tag::nondeterministic_seeded)) {
    recipe->seed = at::empty({}, at::kLong).random_(generator).item<int64_t>();
  }
  return recipe;
}

// The result's shape, or nothing if the operation cannot be run without data or on the CPU.
std::optional<at::Tensor> try_on_meta(const Operation& operation) {
  const auto& declared = operation.handle().schema().arguments();
  torch::jit::Stack stack(operation.arguments().begin(), operation.arguments().end());
  bool is_on_meta = false;
  for (size_t index = 0; index < stack.size(); ++index) {
    c10::IValue& value = stack[index];
    if (operation.writes(index) || (value.isDevice() && !value.toDevice().is_cpu())) return {};
    if (value.isGenerator()) value = {};
    if (declared[index].name() == "device") {
      value = c10::Device(at::kMeta);
      is_on_meta = true;
    } else if (value.isTensor() && value.toTensor().defined() && value.toTensor().dim() > 0) {
      value = shape_of(value.toTensor());
      is_on_meta = true;
    }
  }
  if (!is_on_meta) return {};
  try {
    operation.handle().callBoxed(stack);
  } catch (const c10::Error&) {
    return {};
  }
  const at::Tensor result = stack.back().toTensor();
  const bool fills_storage = result.is_meta() && is_dense(result) && result.storage_offset() == 0 &&
                             result.storage().nbytes() == result.nbytes();
  return fills_storage ? std::optional(result) : std::nullopt;
}

bool defer_result(Operation& operation) {
  if (!is_simple(operation)) return false;
  const WithoutInterceptors unseen;
  const auto shape = try_on_meta(operation);
  if (!shape || shape->numel() < least_deferred_elements) return false;
  operation.answer(std::make_shared<Deferred>(record(operation))
                       ->make_tensor(shape->sizes(), shape->strides(), at::dtype(shape->dtype())));
  return true;
}

// A write such as uniform_() can always wait. Other operations wait only during construction, since
// their results have no history for autograd.
bool Deferred::intercept(Operation& operation) {
  const auto arguments = operation.arguments();
  if (!operation.writes(0)) return open_scopes > 0 && defer_result(operation);
  if (!is_simple(operation) || operation.name() == "aten::set_") return false;
  const at::Tensor target = arguments[0].toTensor();
  bool can_wait = guard_of(target).get() == this;
  for (size_t index = 0; index < arguments.size(); ++index) {
    can_wait = can_wait && (index == 0 || !operation.writes(index));
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      can_wait = can_wait && !(tensor.requires_grad() && at::GradMode::is_enabled());
      // Waiting with a large operand would only hold its memory in place of the target's.
      can_wait = can_wait && (guard_of(tensor) || tensor.numel() < least_deferred_elements);
    });
  }
  if (!can_wait) return false;
  const WithoutInterceptors unseen;
  recipe_ = record(operation);
  bump_version(target);
  operation.answer(target);
  return true;
}

}  // namespace

at::Tensor make_on_demand(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                          std::function<at::Tensor()> make) {
  const auto shape = at::empty_strided(sizes, strides, at::dtype(dtype).device(at::kMeta));
  if (shape.numel() < least_deferred_elements || !is_dense(shape)) return make();
  const auto recipe = std::make_shared<Recipe>(
      Recipe{.call = [make = std::move(make)](auto& stack) { stack.emplace_back(make()); }});
  return std::make_shared<Deferred>(recipe)->make_tensor(sizes, strides, at::dtype(dtype));
}

DeferredInitScope::DeferredInitScope() { ++open_scopes; }
DeferredInitScope::~DeferredInitScope() { --open_scopes; }

// Operations on deferred tensors reach their guards, so this need only catch those that make one.
void DeferredInitScope::handle(Operation& operation) {
  const bool is_factory = std::ranges::none_of(operation.arguments(), &c10::IValue::isTensor);
  if (!is_factory || !defer_result(operation)) operation.proceed();
}

}  // namespace accel::detail
