#include "parallel/tensor/tensor_plan.hpp"

#include "base/report.hpp"
#include "exported/state.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Null if the module is none of these layers.
template <typename Layer, typename... Others>
std::shared_ptr<const TensorGroup>* find_group(torch::nn::Module& module) {
  if (auto* layer = module.as<Layer>()) return &group_of(*layer);
  if constexpr (sizeof...(Others) > 0) return find_group<Others...>(module);
  return nullptr;
}

std::shared_ptr<const TensorGroup>* find_layer_group(torch::nn::Module& module) {
  if (const auto* exported = module.as<ExportedModelImpl>()) return &state_of(*exported).group;
  return find_group<ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, SplitSequence,
                    GatherSequence>(module);
}

class TensorPlanner {
 public:
  explicit TensorPlanner(const ModelParallelSettings& settings) : settings_(settings) {}

  void visit(const std::string& path, torch::nn::Module& module) {
    path_ = path.empty() ? "the model" : path;
    const auto* group = find_layer_group(module);
    if (group == nullptr) {
      for (const auto& weight : module.parameters(/*recurse=*/false))
        plain_.emplace_back(identity(weight), path_);
      return;
    }
    if (*group) {
      fail("{} was divided by an earlier prepare(). Keep that handle, or build the model anew.",
           path_);
    }
    if (const auto* column = module.as<ColumnParallelLinear>()) {
      for (const at::Tensor& weight : {column->weight, column->bias})
        cut(weight, {0, column->parallel_options.parts}, "out_features");
    } else if (const auto* row = module.as<RowParallelLinear>()) {
      cut(row->weight, {1, {row->options.in_features()}}, "in_features");
    } else if (const auto* embedding = module.as<VocabParallelEmbedding>()) {
      cut_embedding(*embedding);
    } else if (const auto* split = module.as<SplitSequence>();
               split != nullptr && settings_.sequence_parallel) {
      if (plan_.sequence_dim.value_or(split->dim) != split->dim)
        fail("{} splits another dim than an earlier SplitSequence of the model", path_);
      plan_.sequence_dim = split->dim;
    }
  }

  TensorPlan finish() {
    if (plan_.cuts.empty()) return {};
    if (settings_.sequence_parallel && !plan_.sequence_dim) {
      fail(
          "sequence_parallel is on, but the model has no accel::SplitSequence. Add one after its "
          "embeddings.");
    }
    for (const auto& [weight, path] : plain_) {
      if (!plan_.cuts.contains(weight)) continue;
      fail(
          "{} shares a weight with a layer that is divided, but needs it whole. For a tied output "
          "layer, call the VocabParallelEmbedding's logits().",
          path);
    }
    return std::move(plan_);
  }

 private:
  void cut(const at::Tensor& weight, const Cut& how, std::string_view what,
           std::string_view remedy = {}) {
    if (!weight.defined()) return;
    for (const int64_t part : how.parts) {
      if (part % settings_.tensor_size == 0) continue;
      fail("tp_size {} does not divide {} {} of {}{}", settings_.tensor_size,
           how.parts.size() > 1 ? fmt::format("the part of {}", part) : fmt::format("the {}", part),
           what, path_, remedy);
    }
    if (plan_.cuts.try_emplace(identity(weight), how).first->second != how)
      fail("{} shares a weight with a layer that divides it in another way", path_);
  }

  void cut_embedding(const VocabParallelEmbeddingImpl& embedding) {
    const auto& options = embedding.options;
    if (!settings_.vocab_parallel_embedding || options.sparse()) return;
    if (options.max_norm() || options.scale_grad_by_freq())
      fail("{} cannot be divided with max_norm or scale_grad_by_freq", path_);
    cut(embedding.weight, {0, {options.num_embeddings()}}, "rows",
        ". Pad the vocabulary, or set vocab_parallel_embedding to false.");
  }

  const ModelParallelSettings& settings_;
  std::string path_;
  TensorPlan plan_;
  std::vector<std::pair<void*, std::string>> plain_;
};

}  // namespace

TensorPlan plan_tensor_cuts(const torch::nn::Module* model, const ModelParallelSettings& settings) {
  if (model == nullptr || settings.tensor_size == 1) return {};
  TensorPlanner planner(settings);
  planner.visit("", const_cast<torch::nn::Module&>(*model));
  for (const auto& item : model->named_modules("", /*include_self=*/false))
    planner.visit(item.key(), *item.value());
  return planner.finish();
}

std::vector<std::shared_ptr<const TensorGroup>*> find_layer_groups(const torch::nn::Module& model) {
  std::vector groups{find_layer_group(const_cast<torch::nn::Module&>(model))};
  for (const auto& module : model.modules(/*include_self=*/false))
    groups.push_back(find_layer_group(*module));
  std::erase(groups, nullptr);
  return groups;
}

}  // namespace accel::detail
