#include "parallel/pipeline/stages.hpp"

#include <c10/util/Type.h>
#include <fmt/ranges.h>

#include "base/report.hpp"
#include "base/text.hpp"
#include "exported/state.hpp"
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

namespace {

// The index of each stage's first module.
std::vector<int64_t> find_stage_begins(const torch::nn::SequentialImpl* layers,
                                       const ModelParallelSettings& settings) {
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

StageValue run_layers(std::vector<torch::nn::AnyModule>& stage, const StageValue& input) {
  auto value = std::visit([&](const auto& held) { return stage[0].any_forward(held); }, input);
  for (auto& layer : std::span(stage).subspan(1)) value = layer.any_forward(std::move(value));
  if (const auto* tensor = value.try_get<at::Tensor>()) return *tensor;
  if (const auto* tensors = value.try_get<std::vector<at::Tensor>>()) return *tensors;
  fail("{} ends a stage, so it must return a Tensor or a std::vector of them, not {}",
       stage.back().ptr()->name(), c10::demangle(value.type_info().name()));
}

std::vector<PipelineStage> cut_sequential(const torch::nn::SequentialImpl& model,
                                          const std::vector<std::string>& split_points) {
  const auto names = model.named_children().keys();
  std::vector<PipelineStage> stages;
  for (int64_t begin = 0, end = 0; begin < std::ssize(names); begin = end) {
    end = stages.size() < split_points.size()
              ? std::ranges::find(names, split_points[stages.size()]) - names.begin()
              : std::ssize(names);
    if (end <= begin)
      fail("pp_split_points must be in the model's order, and after its first module");
    std::vector layers(model.begin() + begin, model.begin() + end);
    PipelineStage& stage = stages.emplace_back(
        [layers](const StageValue& input) mutable { return run_layers(layers, input); });
    for (const auto& layer : layers) {
      for (const auto& list : {layer.ptr()->parameters(), layer.ptr()->buffers()})
        std::ranges::copy(list, std::back_inserter(stage.tensors));
    }
  }
  return stages;
}

std::vector<PipelineStage> cut_exported(const ExportedModelImpl& model,
                                        const std::vector<std::string>& split_points) {
  const auto in_training = state_of(model).training->state_of_stages(split_points);
  const auto in_evaluation = state_of(model).evaluation->state_of_stages(split_points);
  std::vector<PipelineStage> stages;
  for (size_t index = 0; index < in_training.size(); ++index) {
    const auto run = [&model, split_points, index](const StageValue& input) {
      auto outputs = run_exported(model, tensors_in(input), split_points, index);
      return index == split_points.size() ? StageValue(outputs.at(0))
                                          : StageValue(std::move(outputs));
    };
    stages.push_back({.run = run, .tensors = in_training[index]});
    std::ranges::copy(in_evaluation[index], std::back_inserter(stages.back().tensors));
  }
  return stages;
}

}  // namespace

std::vector<std::string> find_split_points(std::span<const std::string> paths,
                                           const ModelParallelSettings& settings,
                                           ModulePatterns& patterns) {
  std::vector<std::string> found;
  for (const std::string& pattern : settings.split_points) {
    std::ranges::copy_if(paths, std::back_inserter(found),
                         [&](const std::string& path) { return patterns.matches(pattern, path); });
  }
  if (!found.empty() && found.size() != settings.split_points.size()) {
    fail("each of the {} pp_split_points must name one module, but together they name {}",
         settings.split_points.size(), printable(fmt::to_string(fmt::join(found, ", "))));
  }
  return found;
}

std::vector<std::string> plan_stages(const torch::nn::Module* model,
                                     const ModelParallelSettings& settings,
                                     ModulePatterns& patterns) {
  const auto* layers = dynamic_cast<const torch::nn::SequentialImpl*>(model);
  if (layers == nullptr || settings.pipeline_size == 1) return {};
  const auto names = layers->named_children().keys();
  if (!settings.split_points.empty()) return find_split_points(names, settings, patterns);
  std::vector<std::string> split_points;
  for (const int64_t begin : find_stage_begins(layers, settings)) {
    if (begin > 0) split_points.push_back(names.at(begin));
  }
  return split_points;
}

std::vector<PipelineStage> cut_into_stages(const torch::nn::Module* model,
                                           const std::vector<std::string>& split_points) {
  if (split_points.empty()) return {};
  if (const auto* exported = model->as<ExportedModelImpl>())
    return cut_exported(*exported, split_points);
  return cut_sequential(dynamic_cast<const torch::nn::SequentialImpl&>(*model), split_points);
}

std::vector<at::Tensor> tensors_in(const StageValue& value) {
  const auto* one = std::get_if<at::Tensor>(&value);
  return one != nullptr ? std::vector{*one} : std::get<std::vector<at::Tensor>>(value);
}

}  // namespace detail
}  // namespace accel
