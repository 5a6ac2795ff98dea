#include "tuning/adapter.hpp"

#include <ATen/Functions.h>
#include <torch/nn/module.h>

#include <mutex>

#include "rewrite/rewrite.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/module_tensors.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

struct LoraTable {
  std::mutex mutex;
  std::unordered_map<void*, std::weak_ptr<LoraLayer>> by_weight;
};

LoraTable& lora_table() {
  static auto* const table = new LoraTable;  // A static model may be destroyed after it.
  return *table;
}

class LoraRewrite final : public Rewrite {
 public:
  [[nodiscard]] Phase phase() const override { return Phase::Adapter; }
  [[nodiscard]] bool looks_up_weights() const override { return true; }
  [[nodiscard]] std::vector<std::string> operators() const override {
    return LinearCall::operators();
  }

  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    const auto linear = LinearCall::of(call);
    const auto layer = linear ? LoraLayer::of(linear->weight) : nullptr;
    const at::Tensor addition = linear && layer ? layer->addition(*linear) : at::Tensor();
    next();
    if (!addition.defined()) return;
    const at::Tensor base = call.result().toTensor();
    call.result() = (base + addition).to(base.scalar_type());
  }
};

at::Tensor with_gradient_times(const at::Tensor& tensor, int factor) {
  at::Tensor same = tensor.view_as(tensor);
  if (same.requires_grad() && at::GradMode::is_enabled())
    same.register_hook([factor](const at::Tensor& gradient) { return gradient * factor; });
  return same;
}

}  // namespace

LoraLayer::LoraLayer(const LinearLayer& layer, std::shared_ptr<Adapter> adapter,
                     const at::Tensor& a, const at::Tensor& b, double scale)
    : adapter_(std::move(adapter)),
      module_(layer.module),
      weight_(layer.weight.getIntrusivePtr()),
      a_(a.getIntrusivePtr()),
      b_(b.getIntrusivePtr()),
      is_transposed_(layer.is_transposed),
      scale_(scale) {}

void LoraLayer::attach(const LinearLayer& layer, std::shared_ptr<Adapter> adapter,
                       const at::Tensor& a, const at::Tensor& b, double scale) {
  static const auto* const rewrite = new LoraRewrite;  // Other threads may be inside it at exit.
  Rewrites::set_outermost(*rewrite);
  hook_on_all_threads(layer.weight);
  const std::shared_ptr<LoraLayer> own(new LoraLayer(layer, std::move(adapter), a, b, scale));
  const auto module = layer.module.lock();
  // A hook is the only thing that a tensor can own.
  module->register_parameter("lora_A", a).register_hook([own](const at::Tensor& /*gradient*/) {});
  module->register_parameter("lora_B", b);
  LoraTable& table = lora_table();
  const std::scoped_lock lock(table.mutex);
  std::erase_if(table.by_weight, [](const auto& entry) { return entry.second.expired(); });
  table.by_weight[identity(layer.weight)] = own;
}

void LoraLayer::detach() {
  if (const auto module = module_.lock()) {
    for (const char* name : {"lora_A", "lora_B"}) unregister_parameter(*module, name);
  }
  LoraTable& table = lora_table();
  const std::scoped_lock lock(table.mutex);
  table.by_weight.erase(weight_._unsafe_get_target());
}

std::shared_ptr<LoraLayer> LoraLayer::of(const at::Tensor& weight) {
  LoraTable& table = lora_table();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.by_weight.find(identity(weight));
  return found != table.by_weight.end() ? found->second.lock() : nullptr;
}

bool LoraLayer::any_has_dropout() {
  LoraTable& table = lora_table();
  const std::scoped_lock lock(table.mutex);
  return std::ranges::any_of(table.by_weight, [](const auto& entry) {
    const auto layer = entry.second.lock();
    return layer && layer->adapter_->config.lora_dropout > 0;
  });
}

at::Tensor LoraLayer::merged(const at::Tensor& weight, const at::Tensor& a,
                             const at::Tensor& b) const {
  const auto plain = suspend_autocast(weight.device().type());
  const at::Tensor change = b.detach().mm(a.detach()).mul_(scale_);
  return (weight.detach() + (is_transposed_ ? change.t() : change)).to(weight.scalar_type());
}

at::Tensor LoraLayer::own_part(const at::Tensor& whole, int64_t dim) const {
  if (!layout_ || !layout_->cut) return whole;
  return own_sections(whole, dim, layout_->cut->parts, layout_->mesh);
}

at::Tensor LoraLayer::addition(const LinearCall& call) const {
  auto [a, b] = factors();
  if (!adapter_->is_enabled || call.is_transposed != is_transposed_ || !b.defined()) return {};
  at::Tensor input = call.input->toTensor();
  if (!AutocastState::current(input.device().type()).enabled) input = input.to(a.scalar_type());
  const double dropout = is_in_training(module_) ? adapter_->config.lora_dropout : 0;
  const bool is_slice = layout_ && layout_->cut && call.weight.sizes() != layout_->sizes;
  const bool has_some_inputs = is_slice && input.size(-1) != a.size(1);
  if (dropout > 0 && has_some_inputs) {
    at::DimVector whole(input.sizes());
    whole.back() = a.size(1);
    input = input * own_part(at::dropout(at::ones(whole, input.options()), dropout, true), -1);
  } else if (dropout > 0) {
    input = at::dropout(input, dropout, /*train=*/true);
  }
  if (is_slice) {
    // Each rank gets a part of these gradients, and the ranks then average them.
    for (at::Tensor* factor : {&a, &b})
      *factor = with_gradient_times(*factor, layout_->mesh.size(Axis::Tensor));
    has_some_inputs ? a = own_part(a, 1) : b = own_part(b, 0);
  }
  return at::linear(at::linear(input, a) * scale_, b);
}

std::vector<std::pair<std::string, std::shared_ptr<LoraLayer>>> find_lora_layers(
    const ModelTensors& model) {
  std::unordered_map<void*, std::string_view> paths;
  for (const auto& [name, weight] : model.parameters)
    paths.try_emplace(identity(weight), parent_path(name));
  std::vector<std::pair<std::string, std::shared_ptr<LoraLayer>>> layers;
  for (const auto& [name, weight] : model.parameters) {
    auto layer = LoraLayer::of(weight);
    const auto path =
        layer ? paths.extract(identity(layer->factors()[0])) : decltype(paths)::node_type();
    if (path) layers.emplace_back(path.mapped(), std::move(layer));
  }
  return layers;
}

}  // namespace accel::detail
