#include "comm/differentiable.hpp"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "base/report.hpp"

namespace accel::detail {
namespace {

struct Collective final : torch::CustomClassHolder {
  std::weak_ptr<Communicator> ranks;
  std::string_view call;
  int64_t number = 0;
  /// This rank's part of a gathered result.
  std::optional<Range> rows;
  at::Tensor result;
};

at::Tensor attach(const std::shared_ptr<Communicator>& ranks, at::Tensor result,
                  const at::Tensor& input, std::string_view call, std::optional<Range> rows = {});

struct CollectiveOverRanks : torch::autograd::Function<CollectiveOverRanks> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& /*input*/,
                            const c10::IValue& collective) {
    context->saved_data["collective"] = collective;
    context->save_for_backward({at::empty({0})});
    return std::move(static_cast<Collective&>(*collective.toCapsule()).result);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    // If this rank's backward starts here, inside a recomputed region, unpacking makes it replay
    // the region together with the other ranks.
    context->get_saved_variables();
    const auto& forward = static_cast<Collective&>(*context->saved_data["collective"].toCapsule());
    const auto ranks = forward.ranks.lock();
    if (!ranks) fail("the backward of {} needs the Accelerator, which is gone", forward.call);
    // Every message about a wait shows an operation's name, so the name carries the remedy.
    ranks->require_same(
        fmt::format("the backward of {} (all ranks' losses must use its result: else pass it a "
                    "detached tensor), from collective #{}",
                    forward.call, forward.number));
    const auto sum = gradients[0].detach().clone(at::MemoryFormat::Contiguous);
    ranks->all_reduce(sum.is_complex() ? at::view_as_real(sum) : sum, ReduceOp::Sum);
    // A sum over the ranks is its own derivative.
    const at::Tensor total = attach(ranks, sum, gradients[0], forward.call);
    return {forward.rows ? total.narrow(0, forward.rows->begin, forward.rows->size()) : total, {}};
  }
};

bool needs_gradient(const at::Tensor& tensor) {
  return at::GradMode::is_enabled() && tensor.requires_grad();
}

at::Tensor attach(const std::shared_ptr<Communicator>& ranks, at::Tensor result,
                  const at::Tensor& input, std::string_view call, std::optional<Range> rows) {
  if (!needs_gradient(input)) return result;
  const auto collective = c10::make_intrusive<Collective>();
  collective->ranks = ranks;
  collective->call = call;
  collective->number = ranks->operations();
  collective->rows = rows;
  collective->result = std::move(result);
  return CollectiveOverRanks::apply(input, c10::IValue::make_capsule(collective));
}

}  // namespace

void gather(const std::shared_ptr<Communicator>& ranks, const Leaves& leaves, FreeSizes free) {
  ranks->require_same(
      describe_call("gather()", leaves, free),
      "Use pad_across_processes() first, or gather_for_metrics() for results of any size.");
  for (at::Tensor* tensor : leaves.tensors) {
    const at::Tensor own = at::atleast_1d(*tensor);
    auto [whole, rows, is_padded] = concatenate(*ranks, own, free);
    const int64_t before = std::accumulate(rows.begin(), rows.begin() + ranks->rank(), int64_t{0});
    *tensor = attach(ranks, std::move(whole), own, "gather()", Range{before, before + own.size(0)});
  }
}

at::Tensor attach_reduction(const std::shared_ptr<Communicator>& ranks, at::Tensor result,
                            const at::Tensor& input, ReduceOp op) {
  if (!needs_gradient(input)) return result;
  at::Tensor term = op == ReduceOp::Mean ? input / ranks->size() : input;
  if (op == ReduceOp::Min || op == ReduceOp::Max) {
    ranks->require_same("reduce(), with gradients");
    const auto is_chosen = input == result;
    const auto ties = is_chosen.to(at::kFloat).contiguous();
    ranks->all_reduce(ties, ReduceOp::Sum);
    term = input * is_chosen / ties.clamp_min(1).to(input.dtype());
  }
  return attach(ranks, std::move(result), term, "reduce()");
}

}  // namespace accel::detail
