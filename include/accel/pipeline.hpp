// What `Accelerator::pipeline_step` takes.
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

/// A `Sequential` that says where it may be cut. Its weights are named as a `Sequential`'s.
class PipelineImpl : public torch::nn::SequentialImpl {
 public:
  /// Appends the modules as one stage. The stages are dealt out evenly, so their number must be a
  /// multiple of `pp_size` times `vpp_size`.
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
  /// The items, such as tokens, over which the loss for this target is a mean. They count as in
  /// `backward(loss, weight)`. By default a batch's micro-batches count by their rows.
  std::function<double(const at::Tensor& target)> weight{};
};

namespace detail {
using LossFunction = std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)>;

/// What enters a stage.
using StageValue = std::variant<at::Tensor, std::vector<at::Tensor>>;

struct PipelineCall {
  StageValue data;
  at::Tensor target;
  /// The whole model, for a pipeline of one stage.
  std::function<at::Tensor(const StageValue&)> forward;
  LossFunction loss;
  PipelineStepOptions options;
};
}  // namespace detail

}  // namespace accel
