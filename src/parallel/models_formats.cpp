// The part of `Models` that decides in which number formats a model's weights are stored and used.
#include <algorithm>

#include "parallel/models.hpp"
#include "rewrite/cast_lists.hpp"
#include "torch_internals/tensors.hpp"
#include "tuning/adapter.hpp"
#include "tuning/number_formats.hpp"
#include "weights/precision.hpp"

namespace accel::detail {

void Models::set_dtypes(const ModelTensors& tensors) const {
  if (ModelPlanner::low_precision(settings_)) give_float32_masters(tensors);
  const auto dtype = dtype_of(settings_.mixed_precision);
  if (dtype && settings_.amp_level == AmpLevel::O3) narrow_weights(tensors, *dtype);
}

void Models::set_number_formats(const ModelTensors& tensors, const ModelPlan& plan) {
  using enum LowPrecisionForm::Readers;
  const bool is_o2 = settings_.amp_level == AmpLevel::O2;
  const auto dtype = dtype_of(settings_.mixed_precision);
  for (const auto& [name, tensor] : tensors.parameters) {
    Weight& weight = *store_.find(tensor);
    // Autocast would keep its copy of a quantised weight in the graph.
    if (dtype && tensor.scalar_type() == at::kFloat &&
        (weight.is_quantized() || (is_o2 && plan.low_precision.contains(name))))
      WeightStore::use_low_precision(weight, *dtype, is_o2 ? Most : Autocast);
    if (const auto layer = LoraLayer::of(tensor)) layer->follow(weight.layout());
  }
  const auto rounded = find_rounded_layers(tensors, settings_);
  for (const LinearLayer& layer : rounded) round_layer(store_, layer);

  const auto report = [&](std::string_view option, std::string_view lacking) {
    without_effect_(
        fmt::format("{} does not act on a prepared model, which has no {}", option, lacking));
  };
  if (settings_.quantize_frozen != Quantization::NO && plan.quantized.empty())
    report("quantize_frozen", "frozen linear layer before its output layer");
  if (settings_.qat.enabled && rounded.empty()) report("qat", "linear layer to round");
  if (settings_.mixed_precision == PrecisionType::FP8 && rounded.empty())
    report("fp8", "linear layer before its output layer");
  for (const std::string& entry : settings_.casts.black_weights) {
    const auto is_named = [&](const auto& weight) { return names_weight(entry, weight.first); };
    if (std::ranges::none_of(tensors.parameters, is_named)) report("amp_black_weights", entry);
  }
}

}  // namespace accel::detail
