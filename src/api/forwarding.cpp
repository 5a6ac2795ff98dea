#include "api/forwarding.hpp"

#include <torch/nn/module.h>

#include <bit>
#include <unordered_map>

#include "kernels/kernel_rewrite.hpp"
#include "optim/half_speed.hpp"
#include "parallel/tensor/slice_guard.hpp"
#include "rewrite/cast_lists.hpp"
#include "rewrite/promotion.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/tensors.hpp"
#include "tuning/fp8.hpp"
#include "tuning/number_formats.hpp"

namespace accel::detail {
namespace {

void warn_if_slow(at::ScalarType dtype) {
  constexpr double noticeable = 1.5;
  const double slowdown = slowdown_on_cpu(dtype);
  if (slowdown < noticeable) return;
  warn(
      fmt::format("matrix products take {:.0f} times as long in {} as in float32 on this CPU, so "
                  "mixed_precision will slow training down",
                  slowdown, dtype_name(dtype)));
}

std::optional<std::string> name_among(const NamedTensors& tensors, const at::Tensor& wanted) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.is_same(wanted)) return name;
  }
  return std::nullopt;
}

// Only its class gives away a layer that has neither weights nor running statistics.
std::optional<std::string> name_of_bare_layer(const ModelTensors& model) {
  const auto lies_in = [](const ModuleName& module) {
    return [&module](const auto& entry) { return parent_path(entry.first) == module.path; };
  };
  for (const ModuleName& module : model.modules) {
    if (module.type.find("BatchNorm") == std::string::npos) continue;
    if (std::ranges::none_of(model.parameters, lies_in(module)) &&
        std::ranges::none_of(model.buffers(), lies_in(module))) {
      return "a layer without tensors";
    }
  }
  return std::nullopt;
}

std::optional<PreparedLayer> find_prepared_layer(const Runtime& runtime,
                                                 const BatchNormInputs& inputs) {
  for (const auto& managed : runtime.parallel->models.all()) {
    const ModelTensors& model = managed->tensors;
    auto name =
        inputs.weight.defined() ? name_among(model.parameters, inputs.weight) : std::nullopt;
    if (!name && inputs.running_mean.defined())
      name = name_among(model.buffers(), inputs.running_mean);
    if (!inputs.weight.defined() && !inputs.running_mean.defined())
      name = name_of_bare_layer(model);
    if (!name) continue;
    return PreparedLayer{
        .name = *name, .model_is_training = model.module != nullptr && model.module->is_training()};
  }
  return std::nullopt;
}

void warn_of_slow_precision(const AcceleratorState& state) {
  const auto dtype = dtype_of(state.mixed_precision);
  if (dtype && state.device.is_cpu()) warn_if_slow(*dtype);
  if (state.mixed_precision == PrecisionType::FP8 && !has_fp8_products(state.device))
    warn("this device has no fp8 products. accel rounds as they would, but that gains no speed");
}

}  // namespace

void set_up_rewrites(Runtime& runtime) {
  const AcceleratorState& state = runtime.job.state;
  const auto dtype = dtype_of(state.mixed_precision);
  if (state.process_index == 0) warn_of_slow_precision(state);
  runtime.earlier_opt_outs = count_autocast_opt_outs();

  const bool syncs = runtime.settings.sync_batch_norm && state.mesh.data_size() > 1;
  const auto& group = runtime.step->batch_group();
  group->find_layer = [&runtime](const auto& inputs) {
    return find_prepared_layer(runtime, inputs);
  };
  group->real_share = [&runtime] { return runtime.passes->batch_in_hand().real_share(); };
  // Under local SGD the program has asked that ranks train on their own.
  group->covers_all_layers = [&runtime, syncs] {
    return syncs && !runtime.parallel->data.is_local();
  };
  if (state.mesh.data_size() > 1) allow_partial_batch_norm(group);

  const auto list = [&](bool is_inside_model) {
    std::vector<std::shared_ptr<const Rewrite>> rewrites;
    if (state.mesh.size(Axis::Tensor) > 1)
      rewrites.push_back(make_slice_check(runtime.parallel->weights));
    if (syncs) rewrites.push_back(make_batch_norm_rewrite(group, is_inside_model));
    if (auto format = make_number_format(runtime.parallel->weights, runtime.settings))
      rewrites.push_back(std::move(format));
    if (dtype && runtime.settings.casts.has_lists())
      rewrites.push_back(make_cast_lists(runtime.settings.casts, runtime.parallel->weights));
    if (dtype) rewrites.push_back(make_operand_promotion());
    const KernelUse inside = dtype ? KernelUse::MixedPrecision : KernelUse::Float32;
    const KernelUse use = is_inside_model ? inside : KernelUse::Loss;
    if (runtime.settings.compile)
      rewrites.push_back(make_kernel_rewrite(state.device.is_cpu() ? use : KernelUse::None));
    return rewrites;
  };
  runtime.parallel->models.set_rewrites(list(/*is_inside_model=*/true));
  Rewrites::set_default(std::make_shared<Rewrites>(list(/*is_inside_model=*/false)));
}

void require_mixed_precision(Runtime& runtime, const at::Tensor& loss) {
  constexpr uint64_t always_checked = 32;  // Enough for every model of a GAN to have had its turn.
  const auto asked = dtype_of(runtime.job.state.mixed_precision);
  if (!asked || !loss.defined() || count_autocast_opt_outs() > runtime.earlier_opt_outs) return;
  if (runtime.settings.casts.has_lists() || runtime.settings.casts.needs_guard) return;
  ++runtime.losses;
  if (runtime.losses > always_checked && !std::has_single_bit(runtime.losses)) return;

  // Whether each weight that is in a matrix product or convolution is so only in float32.
  std::unordered_map<void*, bool> stays_wide;
  for_each_product_of_leaf(loss, [&](const at::Tensor& leaf, at::ScalarType dtype) {
    if (dtype == at::kDouble || leaf.is_complex()) return;  // Autocast leaves those alone.
    stays_wide.try_emplace(identity(leaf), true).first->second &= dtype == at::kFloat;
  });
  for (const auto& managed : runtime.parallel->models.all()) {
    std::optional<std::string> wide;
    bool is_mixed = false;
    for (const auto& [name, weight] : managed->tensors.parameters) {
      const auto found = stays_wide.find(identity(weight));
      if (found == stays_wide.end()) continue;
      is_mixed = is_mixed || !found->second;
      if (!wide) wide = name;
    }
    if (!wide || is_mixed) continue;
    fail(
        "mixed_precision asks for {}, but this loss was computed in float32 by the prepared model "
        "that holds {}. The original module was probably called. Call the model that prepare() "
        "returned, as model(x) or model->method(x), or open `const auto scope = "
        "accelerator.autocast();` first. With {{.enabled = false}} that scope allows float32.",
        dtype_name(*asked), *wide);
  }
}

}  // namespace accel::detail
