// The per-weight state of LibTorch's optimizers.
#pragma once

#include <torch/optim/optimizer.h>

#include <optional>
#include <variant>
#include <vector>

namespace accel::detail {

/// Whether it derives from `ElementWiseOptimizer`, or is a *known* optimizer: exactly SGD, Adam,
/// AdamW, SparseAdam, Adagrad, RMSprop, or one in <accel/optimizers.hpp>, which gather what they
/// need. A subclass of these may step differently.
bool is_element_wise(const torch::optim::Optimizer& optimizer);

/// Whether its class adds members but no `save()`. Nothing if `prepare` saw only its base class.
std::optional<bool> hides_members(const torch::optim::Optimizer& optimizer);

/// The defined tensors of a known optimizer's state, each with one value per element of its weight.
/// Empty for other kinds of state.
std::vector<at::Tensor*> tensors_in(torch::optim::OptimizerParamState& state);

/// Nothing for a custom optimizer's options that do not know their rate.
std::optional<double> rate_of(const torch::optim::OptimizerOptions& options);

/// Replaces the state by what the optimizer's own `load()` makes of the archive. If that throws,
/// the state stays.
void load_archive(torch::optim::Optimizer& optimizer, torch::serialize::InputArchive& archive);

// What follows is for the known optimizers, and names their fields as Python does.

using OptionField = std::variant<double*, bool*, int64_t*, std::tuple<double, double>*>;
using OptionFields = std::vector<std::pair<const char*, OptionField>>;
OptionFields fields_of(torch::optim::OptimizerOptions& options);

struct StateFields {
  int64_t* step = nullptr;  ///< SGD has none.
  /// With one value for each element of the weight.
  std::vector<std::pair<const char*, at::Tensor*>> tensors{};
  /// Small vectors, which each rank that has a part of the weight holds whole.
  std::vector<std::pair<const char*, at::Tensor*>> vectors{};
};
StateFields fields_of(torch::optim::OptimizerParamState& state);
/// The tensors without which a step with these options fails.
std::vector<const char*> needed_fields(torch::optim::OptimizerOptions& options);

/// Empty state for one weight. Null unless the class is a known one.
std::unique_ptr<torch::optim::OptimizerParamState> make_state(
    const torch::optim::Optimizer& optimizer);

}  // namespace accel::detail
