#include "parallel/sync_batch_norm.hpp"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/report.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct HeldGroup final : torch::CustomClassHolder {
  explicit HeldGroup(std::weak_ptr<BatchGroup> held) : group(std::move(held)) {}
  std::weak_ptr<BatchGroup> group;
};

// A sum over the ranks is its own derivative, so this can be differentiated any number of times.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& part,
                            const c10::IValue& held, std::string_view pass) {
    context->saved_data["group"] = held;
    const auto group = static_cast<HeldGroup&>(*held.toCapsule()).group.lock();
    if (!group) fail("SyncBatchNorm's {} needs the Accelerator, which is gone", pass);
    group->ranks->require_same(
        fmt::format("SyncBatchNorm's {}, {} channels", pass, part.size(1) / 2),
        "In training mode, all ranks must run the same layers.");
    auto sum = part.clone(at::MemoryFormat::Contiguous);
    group->ranks->all_reduce(sum, ReduceOp::Sum);
    return sum;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    return {
        apply(gradients[0], context->saved_data["group"], std::string_view("backward")), {}, {}};
  }
};

struct Moments {
  at::Tensor mean;
  at::Tensor variance;
  at::Tensor count;
};

// In float64, which counts exactly and costs nothing at one value per channel.
Moments own_moments(const at::Tensor& input) {
  std::vector<int64_t> dims{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) dims.push_back(dim);
  const int64_t count = input.numel() / std::max<int64_t>(input.size(1), 1);
  // An empty batch has no mean, but must stay in the graph so that its backward takes part.
  const auto [variance, mean] = count > 0 ? at::var_mean(input, dims, /*unbiased=*/false)
                                          : std::tuple(input.sum(dims), input.sum(dims));
  return {.mean = mean.to(at::kDouble),
          .variance = variance.to(at::kDouble),
          .count = at::full({1}, count, input.options().dtype(at::kDouble))};
}

// Ranks exchange means and variances rather than sums of squares, which cancel badly.
Moments all_moments(const std::shared_ptr<BatchGroup>& group, const Moments& own) {
  const int rank = group->ranks->rank();
  const auto row = at::cat({own.mean, own.variance, own.count}).unsqueeze(0);
  const auto rows =
      SumOverRanks::apply(at::constant_pad_nd(row, {0, 0, rank, group->ranks->size() - rank - 1}),
                          c10::IValue::make_capsule(c10::make_intrusive<HeldGroup>(group)),
                          std::string_view("forward"));
  const int64_t channels = own.mean.numel();
  const auto columns = rows.split_with_sizes({channels, channels, 1}, 1);
  const auto counts = columns[2].detach();
  const auto total = counts.sum();
  const auto shares = counts / total;
  const auto mean = (columns[0] * shares).sum(0);
  return {.mean = mean,
          .variance = ((columns[1] + (columns[0] - mean).square()) * shares).sum(0),
          .count = total};
}

void update_running(const at::Tensor& running, const at::Tensor& value, double momentum) {
  if (!running.defined()) return;
  // As in LibTorch's kernel, a graph that saved it in evaluation mode is not told of the write.
  untracked(running).lerp_(value.detach().to(running.dtype()), momentum);
}

}  // namespace

at::Tensor sync_batch_norm(const std::shared_ptr<BatchGroup>& group,
                           const BatchNormInputs& inputs) {
  const at::Tensor& input = inputs.input;
  for (const auto* tensor : {&inputs.weight, &inputs.bias, &inputs.running_mean}) {
    if (!tensor->defined() || tensor->numel() == input.size(1)) continue;
    fail("SyncBatchNorm has {} channels, but was given {}", tensor->numel(), describe(input));
  }
  const auto plain = suspend_autocast(input.device().type());
  group->has_mixed = true;
  const auto wide = input.element_size() == 2 ? input.to(at::kFloat) : input;
  const Moments all = all_moments(group, own_moments(wide));
  // On other devices this check would make the host wait.
  if (all.count.is_cpu() && all.count.item<double>() < 2) {
    fail("SyncBatchNorm needs more than one value per channel over all ranks when training");
  }
  update_running(inputs.running_mean, all.mean, inputs.momentum);
  update_running(inputs.running_var, all.variance.detach() * all.count / (all.count - 1),
                 inputs.momentum);

  auto scale = (all.variance + inputs.eps).rsqrt();
  if (inputs.weight.defined()) scale = scale * inputs.weight;
  auto shift = -all.mean * scale;
  if (inputs.bias.defined()) shift = shift + inputs.bias;
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return at::addcmul(shift.to(wide.dtype()).view(shape), wide, scale.to(wide.dtype()).view(shape))
      .to(input.dtype());
}

void backward_for_other_ranks(const at::Tensor& loss, bool retain_graph) {
  backward_from_nodes(loss, "SumOverRanks", retain_graph);
}

void SyncBatchNormScope::handle(Operation& operation) {
  if (operation.name() != "aten::batch_norm") return operation.proceed();
  // input, weight, bias, running_mean, running_var, training, momentum, eps
  const auto arguments = operation.arguments();
  // Without running statistics a layer passes `training` in evaluation mode too, where one rank
  // alone may call it. Only a missing gradient tells that case apart.
  const bool evaluates =
      !at::GradMode::is_enabled() && (arguments[3].isNone() || !arguments[3].toTensor().defined());
  if (!arguments[5].toBool() || evaluates) return operation.proceed();
  const auto tensor = [&](size_t index) {
    return arguments[index].isNone() ? at::Tensor() : arguments[index].toTensor();
  };
  operation.answer(sync_batch_norm(group_, {.input = tensor(0),
                                            .weight = tensor(1),
                                            .bias = tensor(2),
                                            .running_mean = tensor(3),
                                            .running_var = tensor(4),
                                            .momentum = arguments[6].toDouble(),
                                            .eps = arguments[7].toDouble()}));
}

std::shared_ptr<BatchGroup> SyncBatchNormScope::current() {
  for (Interceptor* interceptor : active()) {
    if (const auto* scope = dynamic_cast<SyncBatchNormScope*>(interceptor)) return scope->group_;
  }
  return nullptr;
}

}  // namespace accel::detail
