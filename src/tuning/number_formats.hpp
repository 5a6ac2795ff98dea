// The rewrites that round the operands of a prepared model's linear layers: `qat` and fp8.
#pragma once

#include "config/settings.hpp"
#include "rewrite/rewrite.hpp"
#include "tuning/fake_quantization.hpp"
#include "tuning/linear_layers.hpp"
#include "weights/weight_store.hpp"

namespace accel::detail {

/// The layers that the settings round. Empty if they ask for neither format.
std::vector<LinearLayer> find_rounded_layers(const ModelTensors& model, const Settings& settings);
/// Has the rewrite act on the layer, whose weight is registered.
void round_layer(const WeightStore& store, const LinearLayer& layer);

/// Null if the settings ask for neither format. `store` must outlive its use.
std::shared_ptr<const Rewrite> make_number_format(const WeightStore& store,
                                                  const Settings& settings);

/// How `qat` rounds a weight, or a view of it that `is_transposed` describes.
Rounding qat_rounding(const at::Tensor& matrix, bool is_transposed, const QatSettings& settings,
                      const WidenMaxima& widen = nullptr);

}  // namespace accel::detail
