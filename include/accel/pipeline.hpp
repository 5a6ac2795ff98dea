// The model and options for `Accelerator::pipeline_step`.
#pragma once

#include <torch/nn/modules/container/sequential.h>

#include <functional>
#include <variant>
#include <vector>

namespace accel {

class PipelineImpl;
namespace detail {
const std::vector<int64_t>& stage_begins(const PipelineImpl& pipeline);
}

/// A `Sequential` with explicit stage boundaries. Its weights have the same names as in a
/// `Sequential`.
class PipelineImpl : public torch::nn::SequentialImpl {
 public:
  /// Appends the modules as one stage. Every pipeline rank gets equally many stages, so their
  /// number must be a multiple of `pp_size` times `vpp_size`.
  template <typename First, typename... Rest>
  void add_stage(First&& first, Rest&&... rest) {
    stage_begins_.push_back(static_cast<int64_t>(size()));
    push_back(std::forward<First>(first));
    (push_back(std::forward<Rest>(rest)), ...);
  }

  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;

 private:
  friend const std::vector<int64_t>& detail::stage_begins(const PipelineImpl& pipeline);

  /// The index of each stage's first module.
  std::vector<int64_t> stage_begins_;
};
TORCH_MODULE(Pipeline);

struct PipelineStepOptions {
  /// Returns the number of items, such as tokens, that the loss for `target` is a mean over, as in
  /// `backward(loss, weight)`. By default each micro-batch is weighted by its number of rows.
  std::function<double(const at::Tensor& target)> weight{};
};

namespace detail {
using LossFunction = std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)>;

/// The input of a pipeline stage.
using StageValue = std::variant<at::Tensor, std::vector<at::Tensor>>;

struct PipelineCall {
  StageValue data;
  at::Tensor target;
  /// The whole model's own `forward`, without a `ForwardScope`.
  std::function<at::Tensor(const StageValue&)> forward;
  LossFunction loss;
  PipelineStepOptions options;
};
}  // namespace detail

}  // namespace accel
