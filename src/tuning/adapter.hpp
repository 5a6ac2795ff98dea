// LoRA at run time. It acts on the products of an adapted weight, in any model and on any thread.
#pragma once

#include <accel/adapters.hpp>

#include "tuning/linear_layers.hpp"
#include "weights/layout.hpp"

namespace accel::detail {

/// What the layers of one model's adapter share.
struct Adapter {
  LoraConfig config;
  bool is_enabled = true;
  /// The tensors of `modules_to_save` by their names, as they were before training.
  NamedTensors originals{};
  /// Frozen tensors that came in the adapter's file: the key there, and the name in the model.
  std::vector<std::pair<std::string, std::string>> loaded_base{};
};

/// One adapted layer. It lives as long as its parameter `lora_A`.
class LoraLayer {
 public:
  /// Registers the factors with the layer's module.
  static void attach(const LinearLayer& layer, std::shared_ptr<Adapter> adapter,
                     const at::Tensor& a, const at::Tensor& b, double scale);
  /// Null unless it is the weight of an adapted layer.
  static std::shared_ptr<LoraLayer> of(const at::Tensor& weight);
  /// Whether some adapter in this process draws random numbers.
  static bool any_has_dropout();

  [[nodiscard]] const std::shared_ptr<Adapter>& adapter() const { return adapter_; }
  [[nodiscard]] at::Tensor weight() const { return at::Tensor(weight_.lock()); }
  [[nodiscard]] std::array<at::Tensor, 2> factors() const {
    return {at::Tensor(a_.lock()), at::Tensor(b_.lock())};
  }

  /// Tells it how tensor parallelism cuts the weight. The factors stay whole.
  void follow(const Layout& layout) { layout_ = layout; }
  /// The sum of the weight and the adapter, from whole values of the three.
  [[nodiscard]] at::Tensor merged(const at::Tensor& weight, const at::Tensor& a,
                                  const at::Tensor& b) const;
  /// Removes the factors from the module.
  void detach();

  /// What it adds to the call's result. Undefined if nothing.
  [[nodiscard]] at::Tensor addition(const LinearCall& call) const;

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  LoraLayer(const LinearLayer& layer, std::shared_ptr<Adapter> adapter, const at::Tensor& a,
            const at::Tensor& b, double scale);
  [[nodiscard]] at::Tensor own_part(const at::Tensor& whole, int64_t dim) const;

  std::shared_ptr<Adapter> adapter_;
  std::weak_ptr<torch::nn::Module> module_;
  WeakTensor weight_, a_, b_;
  bool is_transposed_;
  double scale_;
  std::optional<Layout> layout_;
};

/// The adapted layers of a model, by their paths.
std::vector<std::pair<std::string, std::shared_ptr<LoraLayer>>> find_lora_layers(
    const ModelTensors& model);

}  // namespace accel::detail
