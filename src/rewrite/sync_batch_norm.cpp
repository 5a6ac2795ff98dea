#include "rewrite/sync_batch_norm.hpp"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <c10/util/ScopeExit.h>

#include <set>

#include "base/report.hpp"
#include "comm/differentiable.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/autograd.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Every message about a wait shows an operation's name, so the name carries the remedy.
constexpr std::string_view forward_name =
    "BatchNorm's forward (all ranks must run it: else call eval() or set sync_batch_norm=false)";
constexpr std::string_view backward_name =
    "BatchNorm's backward (all ranks must run it: else set sync_batch_norm=false)";
constexpr std::string_view gradient_free = ", without gradients";

// Which of the ranks' differing operations is a BatchNorm that can go ahead without the others.
std::optional<std::string> choose_partial(const BatchGroup& group,
                                          const std::vector<std::string>& operations) {
  // Right after a common forward, one rank's extra forward may have met another's next one.
  if (group.last_common_forward + 1 == group.ranks->operations()) return std::nullopt;
  std::set<std::string> layers;
  for (const std::string& operation : operations) {
    if (operation.starts_with(forward_name) || operation.starts_with(backward_name))
      layers.insert(operation);
  }
  // A rank that draws samples may meet the others' next training step.
  if (layers.size() > 1)
    std::erase_if(layers, [](const auto& layer) { return !layer.ends_with(gradient_free); });
  return layers.size() == 1 ? std::optional(*layers.begin()) : std::nullopt;
}

// On all ranks, when their operations differ.
Communicator::Settlement sum_among_some(BatchGroup& group,
                                        const std::vector<std::string>& operations) {
  const auto chosen = choose_partial(group, operations);
  if (!chosen) return Communicator::Settlement::Refuse;
  const auto members = static_cast<int>(std::ranges::count(operations, *chosen));
  group.has_mixed = group.has_mixed || members > 1;
  if (operations[group.ranks->rank()] != *chosen) {
    group.ranks->all_gather_bytes("");
    return Communicator::Settlement::Retry;
  }
  const auto own = group.own_part.cpu();
  auto sum = at::zeros_like(own);
  for (std::string& part : group.ranks->all_gather_bytes(
           {static_cast<const char*>(own.const_data_ptr()), own.nbytes()})) {
    if (!part.empty()) sum += as_tensor(part).clone().view(own.scalar_type()).view_as(own);
  }
  group.partial_sum = {sum.to(group.own_part.device()), members};
  return Communicator::Settlement::GoAhead;
}

// One layer's forward, as its backward passes find it.
struct Meeting final : torch::CustomClassHolder {
  Meeting(std::weak_ptr<BatchGroup> held, std::string text)
      : group(std::move(held)), layer(std::move(text)) {}

  // The first call is the forward.
  at::Tensor sum(const at::Tensor& part, bool records) {
    const auto alive = group.lock();
    if (!alive) fail("BatchNorm's backward needs the Accelerator, which is gone");
    Communicator& ranks = *alive->ranks;
    const bool is_forward = members == 0;
    auto total = alive->own_part = part.clone(at::MemoryFormat::Contiguous);
    const auto tidy = c10::make_scope_exit([&] {
      alive->own_part.reset();
      alive->partial_sum.reset();
    });
    ranks.require_same(
        is_forward ? fmt::format("{}, {}{}", forward_name, layer, records ? "" : gradient_free)
                   : fmt::format("{}, {} from collective #{}", backward_name, layer, number),
        "In training mode, all ranks must run the same layers.");
    int present = ranks.size();
    if (alive->partial_sum) {
      std::tie(total, present) = *alive->partial_sum;
    } else {
      ranks.all_reduce(total, ReduceOp::Sum);
      alive->has_mixed = true;
      if (is_forward) alive->last_common_forward = ranks.operations();
    }
    if (is_forward) std::tie(members, number) = std::pair(present, ranks.operations());
    if (present != members) {
      fail(
          "{} ranks ran the forward of BatchNorm ({}) together, but only {} its backward. Call "
          "backward() on all, with the weight 0 for a loss that does not count, or set "
          "sync_batch_norm=false.",
          members, layer, present);
    }
    return total;
  }

  std::weak_ptr<BatchGroup> group;
  std::string layer;
  int members = 0;
  int64_t number = 0;
};

// A sum over the ranks is its own derivative, so this can be differentiated any number of times.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& part,
                            const c10::IValue& meeting, bool records) {
    context->saved_data["meeting"] = meeting;
    context->save_for_backward({part});
    return static_cast<Meeting&>(*meeting.toCapsule()).sum(part, records);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    // This replays a checkpoint() region, as the other ranks have, on one whose backward starts
    // here.
    context->get_saved_variables();
    return {apply(gradients[0], context->saved_data["meeting"], true), {}, {}};
  }
};

std::vector<int64_t> channel_shape(const at::Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return shape;
}

// Each channel's mean and biased variance. BatchNorm's kernel is several times as fast as var_mean.
struct ChannelMoments : torch::autograd::Function<ChannelMoments> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input) {
    const auto [mean, variance] = at::batch_norm_update_stats(input, {}, {}, 0);
    context->save_for_backward({input, mean});
    return {mean, variance};
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const auto saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const int64_t count = input.numel() / input.size(1);
    const auto shape = channel_shape(input);
    return {at::addcmul((gradients[0] / count).view(shape), input - saved[1].view(shape),
                        (gradients[1] * 2 / count).view(shape))};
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
  const auto moments =
      count > 0 ? ChannelMoments::apply(input) : variable_list{input.sum(dims), input.sum(dims)};
  return {.mean = moments[0].to(at::kDouble),
          .variance = moments[1].to(at::kDouble),
          .count = at::full({1}, count, input.options().dtype(at::kDouble))};
}

// Ranks exchange means and variances rather than sums of squares, which cancel badly.
Moments all_moments(const std::shared_ptr<BatchGroup>& group, const Moments& own,
                    std::string_view name) {
  const int rank = group->ranks->rank();
  const int64_t channels = own.mean.numel();
  const auto meeting =
      c10::make_intrusive<Meeting>(group, fmt::format("{}, {} channels", name, channels));
  const auto row = at::cat({own.mean, own.variance, own.count}).unsqueeze(0);
  const auto rows =
      SumOverRanks::apply(at::constant_pad_nd(row, {0, 0, rank, group->ranks->size() - rank - 1}),
                          c10::IValue::make_capsule(meeting), at::GradMode::is_enabled());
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

at::Tensor normalise(const std::shared_ptr<BatchGroup>& group, const BatchNormInputs& inputs,
                     const std::optional<PreparedLayer>& layer) {
  const at::Tensor& input = inputs.input;
  for (const auto* tensor : {&inputs.weight, &inputs.bias, &inputs.running_mean}) {
    if (!tensor->defined() || tensor->numel() == input.size(1)) continue;
    fail("BatchNorm has {} channels, but was given {}", tensor->numel(), describe(input));
  }
  const auto plain = suspend_autocast(input.device().type());
  const auto wide = input.element_size() == 2 ? input.to(at::kFloat) : input;
  Moments own = own_moments(wide);
  own.count *= group->real_share();  // Padding repeats samples, so it changes only their number.
  const Moments all = all_moments(group, own, layer ? layer->name : "a layer");
  // On other devices this check would make the host wait.
  if (all.count.is_cpu() && all.count.item<double>() < 2) {
    fail("BatchNorm needs more than one value per channel over all ranks when training");
  }
  update_running(inputs.running_mean, all.mean, inputs.momentum);
  update_running(inputs.running_var, all.variance.detach() * all.count / (all.count - 1),
                 inputs.momentum);

  auto scale = (all.variance + inputs.eps).rsqrt();
  if (inputs.weight.defined()) scale = scale * inputs.weight;
  auto shift = -all.mean * scale;
  if (inputs.bias.defined()) shift = shift + inputs.bias;
  const auto shape = channel_shape(input);
  return at::addcmul(shift.to(wide.dtype()).view(shape), wide, scale.to(wide.dtype()).view(shape))
      .to(input.dtype());
}

class BatchNormRewrite final : public Rewrite {
 public:
  BatchNormRewrite(std::weak_ptr<BatchGroup> group, bool is_inside_model)
      : group_(std::move(group)), is_inside_model_(is_inside_model) {}

  [[nodiscard]] Phase phase() const override { return Phase::Exchange; }

  // instance_norm is listed so that the batch_norm inside it is left alone.
  [[nodiscard]] std::vector<std::string> operators() const override {
    return {"batch_norm", "instance_norm"};
  }

  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    const auto group = group_.lock();
    const auto arguments = call.arguments();
    const auto tensor = [&](size_t index) {
      return arguments[index].isTensor() ? arguments[index].toTensor() : at::Tensor();
    };
    const bool uses_batch =
        call.handle().schema().name() == "aten::batch_norm" && arguments[5].toBool();
    if (!uses_batch || !group || !group->covers_all_layers() || tensor(0).dim() < 2) return next();
    const BatchNormInputs inputs{.input = tensor(0),
                                 .weight = tensor(1),
                                 .bias = tensor(2),
                                 .running_mean = tensor(3),
                                 .running_var = tensor(4),
                                 .momentum = arguments[6].toDouble(),
                                 .eps = arguments[7].toDouble()};
    const auto layer = group->find_layer(inputs);
    // A layer without running statistics uses the batch's in evaluation mode too, and there each
    // rank is on its own.
    const bool evaluates = !inputs.running_mean.defined() && !at::GradMode::is_enabled() &&
                           (!layer || !layer->model_is_training);
    if (evaluates || (!layer && !is_inside_model_)) return next();
    call.answer(normalise(group, inputs, layer));
  }

 private:
  std::weak_ptr<BatchGroup> group_;
  bool is_inside_model_;
};

}  // namespace

std::shared_ptr<const Rewrite> make_batch_norm_rewrite(const std::shared_ptr<BatchGroup>& group,
                                                       bool is_inside_model) {
  return std::make_shared<BatchNormRewrite>(group, is_inside_model);
}

void allow_partial_batch_norm(const std::shared_ptr<BatchGroup>& group) {
  group->ranks->on_mismatch([held = std::weak_ptr(group)](const auto& operations) {
    const auto alive = held.lock();
    return alive ? sum_among_some(*alive, operations) : Communicator::Settlement::Refuse;
  });
}

at::Tensor sync_batch_norm(const std::shared_ptr<BatchGroup>& group,
                           const BatchNormInputs& inputs) {
  return normalise(group, inputs, group->find_layer(inputs));
}

void backward_for_other_ranks(const at::Tensor& loss, bool retain_graph) {
  backward_from_nodes(loss, exchange_node_mark, retain_graph);
}

}  // namespace accel::detail
