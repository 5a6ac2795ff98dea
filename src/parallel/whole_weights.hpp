// Showing the program whole, exact weights, whatever their layout.
#pragma once

#include <torch/ordered_dict.h>

#include "parallel/parallelism.hpp"

namespace accel::detail {

/// While alive, each of these weights is an ordinary, whole tensor on every rank.
class WholeWeights {
 public:
  /// Collective. It leaves out tensors that are not registered, or are summoned already.
  WholeWeights(WeightStore& store, std::span<const at::Tensor> tensors, bool with_gradients,
               std::string_view call);
  WholeWeights(const WholeWeights&) = delete;
  WholeWeights& operator=(const WholeWeights&) = delete;
  /// Gives the weights their usual layout again. Changes are lost unless they were kept.
  ~WholeWeights();

  /// Collective. Keeps the weights and gradients as they now are, which all ranks have made alike.
  void keep_all();
  /// Collective. Runs `work`, and keeps on all ranks what any rank has changed in it. Throws if two
  /// have changed a tensor in different ways.
  void edit(const std::function<void()>& work);

 private:
  class Summoned;
  struct Edit;
  void finish_writing() const;

  WeightStore& store_;
  std::string call_;
  std::vector<std::unique_ptr<Summoned>> summoned_;
};

/// Collective. See `Accelerator::summon_full_params`.
void summon_model(Parallelism& parallel, const ModelTensors& model,
                  const std::function<void()>& work, bool with_gradients);

/// Copies on the CPU, in which tied weights stay tied. Collective under sharding, tensor
/// parallelism and pipelines.
torch::OrderedDict<std::string, at::Tensor> copy_state(Parallelism& parallel,
                                                       const ModelTensors& model);

}  // namespace accel::detail
