#include "tuning/number_formats.hpp"

#include "torch_internals/autocast.hpp"
#include "torch_internals/interception.hpp"
#include "tuning/fp8.hpp"

namespace accel::detail {
namespace {

struct RoundedLayer final : Weight::Attachment {
  explicit RoundedLayer(Weight& /*weight*/) {}
  std::optional<LinearLayer> layer;
};

class NumberFormat final : public Rewrite {
 public:
  NumberFormat(const WeightStore& store, const Settings& settings)
      : store_(store), qat_(settings.qat), fp8_(settings.fp8) {}

  [[nodiscard]] Phase phase() const override { return Phase::NumberFormat; }
  [[nodiscard]] bool looks_up_weights() const override { return true; }
  [[nodiscard]] std::vector<std::string> operators() const override {
    return LinearCall::operators();
  }

  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    const auto linear = LinearCall::of(call);
    Weight* weight = linear ? store_.find(linear->weight) : nullptr;
    if (!linear || weight == nullptr) return next();
    const auto& layer = weight->attachment<RoundedLayer>().layer;
    if (!layer || layer->is_transposed != linear->is_transposed) return next();
    if (qat_.enabled) {
      round_operands(*linear, *weight);
      return next();
    }
    const at::Tensor& input = linear->input->toTensor();
    const auto autocast = AutocastState::current(input.device().type());
    if (!autocast.enabled || input.scalar_type() == at::kDouble ||
        !(fp8_.acts_in_evaluation || is_in_training(layer->module)))
      return next();
    const at::Tensor& matrix = linear->matrix->toTensor();
    const at::Tensor product =
        fp8_linear(input, linear->takes_transposed ? matrix.t() : matrix, autocast.dtype, fp8_);
    call.answer(linear->bias.defined() ? product + linear->bias.to(autocast.dtype) : product);
  }

 private:
  // A rank with a slice takes the scales of the whole, and so rounds as one process does.
  void round_operands(const LinearCall& call, const Weight& weight) const {
    const auto& cut = weight.layout().cut;
    const bool is_slice = cut && !weight.is_summoned();
    const bool has_some_inputs = is_slice && cut->dim == (call.is_transposed ? 0 : 1);
    const WidenMaxima widen = [&](const at::Tensor& maxima) {
      const WithoutInterceptors unseen;
      Communicator& ranks = *store_.job().groups.tensor;
      ranks.require_same(
          fmt::format("the scales of {}, {} of them", weight.name(), maxima.numel()));
      ranks.all_reduce(maxima, ReduceOp::Max);
    };
    const at::Tensor input = call.input->toTensor();
    const at::Tensor matrix = call.matrix->toTensor();
    const auto plain = suspend_autocast(input.device().type());
    *call.input = rounding_of_input(input, qat_.activation_bits, has_some_inputs ? widen : nullptr)
                      .rounded(input);
    const bool shares_scales = qat_.is_channel_wise ? has_some_inputs : is_slice;
    *call.matrix =
        qat_rounding(matrix, call.takes_transposed, qat_, shares_scales ? widen : nullptr)
            .rounded(matrix);
  }

  const WeightStore& store_;
  QatSettings qat_;
  Fp8Settings fp8_;
};

}  // namespace

std::vector<LinearLayer> find_rounded_layers(const ModelTensors& model, const Settings& settings) {
  if (!settings.qat.enabled && settings.mixed_precision != PrecisionType::FP8) return {};
  auto layers = find_linear_layers(model);
  std::erase_if(layers, [&](const LinearLayer& layer) {
    if (!settings.qat.enabled) return layer.is_output;
    return std::ranges::any_of(settings.qat.skipped, [&](const std::string& text) {
      return layer.path.find(text) != std::string::npos;
    });
  });
  return layers;
}

void round_layer(const WeightStore& store, const LinearLayer& layer) {
  store.find(layer.weight)->attachment<RoundedLayer>().layer = layer;
}

std::shared_ptr<const Rewrite> make_number_format(const WeightStore& store,
                                                  const Settings& settings) {
  if (!settings.qat.enabled && settings.mixed_precision != PrecisionType::FP8) return nullptr;
  return std::make_shared<NumberFormat>(store, settings);
}

Rounding qat_rounding(const at::Tensor& matrix, bool is_transposed, const QatSettings& settings,
                      const WidenMaxima& widen) {
  const auto dims = settings.is_channel_wise ? std::vector<int64_t>{is_transposed ? 0 : 1}
                                             : std::vector<int64_t>{0, 1};
  return rounding_of_weight(matrix, dims, settings.weight_bits, widen);
}

}  // namespace accel::detail
