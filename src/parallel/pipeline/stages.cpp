#include "parallel/pipeline/stages.hpp"

#include <c10/util/Type.h>

#include "base/report.hpp"
#include "parallel/pipeline/schedule.hpp"

namespace accel {

std::shared_ptr<torch::nn::Module> PipelineImpl::clone(
    const std::optional<at::Device>& device) const {
  auto copy = std::make_shared<PipelineImpl>();
  static_cast<SequentialImpl&>(*copy) =
      static_cast<SequentialImpl&>(*SequentialImpl::clone(device));
  copy->stage_begins_ = stage_begins_;
  return copy;
}

namespace detail {

const std::vector<int64_t>& stage_begins(const PipelineImpl& pipeline) {
  return pipeline.stage_begins_;
}

std::vector<int64_t> plan_stages(const torch::nn::Module* model,
                                 const ModelParallelSettings& settings) {
  const auto* layers = dynamic_cast<const torch::nn::SequentialImpl*>(model);
  if (layers == nullptr || settings.pipeline_size == 1) return {};
  const int64_t stages = settings.pipeline_size * settings.stages_per_rank;
  if (const auto* pipeline = dynamic_cast<const PipelineImpl*>(layers)) {
    const auto& listed = stage_begins(*pipeline);
    if (listed.empty() || std::ssize(listed) % stages != 0) {
      fail(
          "pp_size is {} and vpp_size {}, so the Pipeline needs a multiple of {} stages, but it "
          "has {}",
          settings.pipeline_size, settings.stages_per_rank, stages, listed.size());
    }
    std::vector<int64_t> begins{0};
    for (int64_t stage = 1; stage < stages; ++stage)
      begins.push_back(listed[stage * std::ssize(listed) / stages]);
    return begins;
  }
  if (std::ssize(*layers) < stages) return {};
  std::vector<int64_t> costs;
  for (const auto& layer : *layers) {
    int64_t& cost = costs.emplace_back(0);
    for (const auto& weight : layer.ptr()->parameters()) cost += weight.numel();
  }
  return balance_stages(costs, stages);
}

std::vector<PipelineStage> cut_into_stages(const torch::nn::Module* model,
                                           std::vector<int64_t> begins) {
  const auto* layers = dynamic_cast<const torch::nn::SequentialImpl*>(model);
  if (layers == nullptr || begins.empty()) return {};
  begins.push_back(std::ssize(*layers));
  std::vector<PipelineStage> stages;
  for (size_t stage = 1; stage < begins.size(); ++stage)
    stages.emplace_back(layers->begin() + begins[stage - 1], layers->begin() + begins[stage]);
  return stages;
}

StageValue run_stage(PipelineStage& stage, const StageValue& input) {
  auto value = std::visit([&](const auto& held) { return stage[0].any_forward(held); }, input);
  for (auto& layer : std::span(stage).subspan(1)) value = layer.any_forward(std::move(value));
  if (const auto* tensor = value.try_get<at::Tensor>()) return *tensor;
  if (const auto* tensors = value.try_get<std::vector<at::Tensor>>()) return *tensors;
  fail("{} ends a stage, so it must return a Tensor or a std::vector of them, not {}",
       stage.back().ptr()->name(), c10::demangle(value.type_info().name()));
}

std::vector<at::Tensor> tensors_in(const StageValue& value) {
  const auto* one = std::get_if<at::Tensor>(&value);
  return one != nullptr ? std::vector{*one} : std::get<std::vector<at::Tensor>>(value);
}

}  // namespace detail
}  // namespace accel
