#include "torch_internals/placeholder.hpp"

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <atomic>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

namespace variables = torch::autograd::impl;

// LibTorch asks for the storage, or copies the metadata, on every way to a tensor's memory.
class PlaceholderImpl final : public c10::TensorImpl {
 public:
  PlaceholderImpl(const TensorForm& form, std::weak_ptr<ValueSource> own_source, size_t own_number)
      : TensorImpl(
            c10::DispatchKeySet(c10::computeDispatchKey(form.dtype, at::kStrided, form.device)),
            c10::scalarTypeToTypeMeta(form.dtype), form.device),
        source(std::move(own_source)),
        number(own_number) {
    set_sizes_and_strides(form.sizes, form.strides);
  }

  bool has_storage() const override { return static_cast<bool>(storage()); }
  const c10::Storage& storage() const override {
    require_values();
    return TensorImpl::storage();
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& counter,
                                                         bool may_change) const override {
    require_values();
    return TensorImpl::shallow_copy_and_detach(counter, may_change);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& counter,
                                                         bool may_change) const override {
    require_values();
    return TensorImpl::shallow_copy_and_detach(std::move(counter), may_change);
  }
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override {
    require_values();
    TensorImpl::shallow_copy_from(other);
  }

  [[nodiscard]] bool is_waiting() const { return !storage_; }

  void take_memory(const at::Tensor& values, bool keeps_version) {
    const TensorImpl* other = values.unsafeGetTensorImpl();
    const c10::VariableVersion counter = (keeps_version ? this : other)->version_counter();
    copy_tensor_metadata(other, this, counter, /*allow_tensor_metadata_change=*/true);
  }

  std::weak_ptr<ValueSource> source;
  size_t number;

 private:
  void require_values() const {
    if (!is_waiting()) return;
    if (const auto alive = source.lock()) alive->fill_placeholders();
    if (!is_waiting()) return;
    fail(
        "this tensor was kept from a model's forward(), and has no values. Under pp_size only the "
        "result of forward() is computed, and nothing is if forward() throws.");
  }
};

// An explicit instantiation may name a private member. LibTorch has no call that moves this one.
template <auto Meta>
struct AutogradAccess {
  friend void move_autograd(const at::Tensor& from, const at::Tensor& to) {
    to.unsafeGetTensorImpl()->*Meta = std::move(from.unsafeGetTensorImpl()->*Meta);
  }
};
void move_autograd(const at::Tensor& from, const at::Tensor& to);
template struct AutogradAccess<&c10::TensorImpl::autograd_meta_>;

PlaceholderImpl* placeholder_impl(const at::Tensor& tensor) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  return typeid(*impl) == typeid(PlaceholderImpl) ? static_cast<PlaceholderImpl*>(impl) : nullptr;
}

// A node's topological number must exceed those of all nodes behind it, and is fixed once another
// node leads to it. This one gets its edge later, so it takes a number far above all earlier ones.
struct PlaceholderBackward final : torch::autograd::Node {
  PlaceholderBackward() {
    constexpr uint64_t gap = 1 << 20;
    static std::atomic<uint64_t> last = 0;
    topological_nr_ = last += gap;
  }

 protected:
  // NOLINTNEXTLINE(*-rvalue-reference-param-not-moved)
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    if (next_edges().empty())
      fail("backward reached a tensor that was kept from a model's forward(), and has no values");
    return gradients;
  }
};

// Nodes are held by a std::shared_ptr in older versions of LibTorch.
template <typename Pointer>
Pointer make_placeholder_node() {
  if constexpr (std::same_as<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<PlaceholderBackward>();
  } else {
    using Made = std::conditional_t<sizeof(Pointer) != 0, PlaceholderBackward, void>;
    return c10::make_intrusive<Made>();
  }
}

}  // namespace

TensorForm TensorForm::of(const at::Tensor& tensor) {
  return {.sizes = at::DimVector(tensor.sizes()),
          .strides = at::DimVector(tensor.strides()),
          .dtype = tensor.scalar_type(),
          .device = tensor.device(),
          .requires_grad = tensor.requires_grad()};
}

std::pair<Placeholder, at::Tensor> Placeholder::make(const TensorForm& form,
                                                     std::weak_ptr<ValueSource> source,
                                                     size_t number) {
  at::Tensor tensor = at::detail::make_tensor<PlaceholderImpl>(form, std::move(source), number);
  Placeholder placeholder(tensor);
  if (form.requires_grad) placeholder.require_grad();
  return {std::move(placeholder), std::move(tensor)};
}

std::optional<size_t> Placeholder::number_of(const at::Tensor& tensor, const ValueSource& source) {
  const PlaceholderImpl* impl = placeholder_impl(tensor);
  const bool is_own = impl != nullptr && impl->is_waiting() && impl->source.lock().get() == &source;
  return is_own ? std::optional(impl->number) : std::nullopt;
}

at::Tensor Placeholder::lock() const { return at::Tensor(tensor_.lock()); }

bool Placeholder::is_held() const {
  return !tensor_.expired() || has_hook() || (node_ && node_.use_count() > 1);
}

bool Placeholder::has_hook() const {
  return node_ && !(node_->tensor_pre_hooks().empty() && node_->retains_grad_hooks().empty());
}

bool Placeholder::is_in_autograd() const {
  const at::Tensor tensor = lock();
  if (!node_) return tensor.requires_grad();
  return variables::grad_fn_unsafe(tensor) != node_.get() || node_.use_count() > 2 || has_hook();
}

void Placeholder::require_grad() {
  const at::Tensor tensor = lock();
  if (node_ || !tensor.defined() || !(tensor.is_floating_point() || tensor.is_complex())) return;
  node_ = make_placeholder_node<decltype(node_)>();
  variables::set_gradient_edge(tensor, {node_, node_->add_input_metadata(tensor)});
}

// The graph's own uses of the values do not pass through `node_`, so the hooks move.
void Placeholder::connect(const at::Tensor& values) const {
  node_->next_edges().push_back(variables::gradient_edge(values));
  node_->retains_grad_hooks().clear();
  for (auto& hook : std::exchange(node_->tensor_pre_hooks(), {})) {
    if (!values.requires_grad()) return;
    values.register_hook([own = std::shared_ptr(std::move(hook))](const at::Tensor& gradient) {
      return (*own)({gradient}).at(0);
    });
  }
}

void Placeholder::fill(at::Tensor values, bool is_shared) const {
  const at::Tensor tensor = lock();
  const bool was_saved = tensor.defined() && is_in_autograd() && version(values) != 0;
  if (node_) connect(values);
  if (!tensor.defined()) return;
  if (values.sizes() != tensor.sizes()) {
    fail("a traced model has made {} where accel expected {}, since a shape depends on values",
         describe(values), describe(tensor));
  }
  const auto edge = variables::gradient_edge(values);
  // A pass may have changed the memory order, on which the program's view() can depend.
  if (!is_shared && tensor.is_non_overlapping_and_dense() && !same_memory_order(values, tensor)) {
    values = at::empty_strided(tensor.sizes(), tensor.strides(), values.options())
                 .copy_(values.detach());
  }
  placeholder_impl(tensor)->take_memory(values, /*keeps_version=*/was_saved);
  const bool has_own_history =
      node_ ? variables::grad_fn_unsafe(tensor) != node_.get() : tensor.requires_grad();
  if (has_own_history) return;
  const bool retains_grad = tensor.retains_grad();
  if (is_shared || (values.requires_grad() && values.is_leaf())) {
    move_autograd(values.alias(), tensor);
  } else {
    tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
    if (edge.is_valid()) variables::set_gradient_edge(tensor, edge);
  }
  if (retains_grad) tensor.retain_grad();
}

torch::autograd::Edge Placeholder::behind(const torch::autograd::Edge& edge) {
  const auto* node = dynamic_cast<const PlaceholderBackward*>(edge.function.get());
  return node != nullptr && !node->next_edges().empty() ? node->next_edge(0) : edge;
}

Disguise::Disguise(at::Tensor tensor, const at::Tensor& stand_in)
    : tensor_(std::move(tensor)),
      storage_(tensor_.storage()),
      form_(TensorForm::of(tensor_)),
      offset_(tensor_.storage_offset()) {
  tensor_.unsafeGetTensorImpl()->set_storage_keep_dtype(stand_in.storage());
  tensor_.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides(), 0);
}

// NOLINTNEXTLINE(*-exception-escape): it only puts back what was there before.
Disguise::~Disguise() {
  tensor_.unsafeGetTensorImpl()->set_storage_keep_dtype(storage_);
  tensor_.unsafeGetTensorImpl()->set_sizes_and_strides(form_.sizes, form_.strides, offset_);
}

}  // namespace accel::detail
