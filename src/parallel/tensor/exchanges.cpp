#include "parallel/tensor/exchanges.hpp"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/report.hpp"
#include "comm/comparison.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Passage : torch::CustomClassHolder {
  std::shared_ptr<const TensorGroup> group;
  std::string_view layer;
  Move forward;
  Move backward;
};

at::Tensor dense_clone(const at::Tensor& tensor) {
  return tensor.clone(at::MemoryFormat::Contiguous);
}

// One row per rank.
at::Tensor shares_of(const Passage& passage, const at::Tensor& whole, int64_t dim) {
  const int size = passage.group->size;
  if (whole.size(dim) % size != 0) {
    fail("{} cannot divide dim {} of {} among tp_size {} ranks. Pad it to a multiple of {}.",
         passage.layer, dim, describe(whole), size, size);
  }
  return whole.unflatten(dim, {size, whole.size(dim) / size}).movedim(dim, 0);
}

at::Tensor run_move(const Passage& passage, Move move, const at::Tensor& input,
                    std::string_view direction) {
  using enum Move::Kind;
  if (move.kind == Keep) return input.view_as(input);
  const int64_t dim = move.kind == Sum ? 0 : at::maybe_wrap_dim(move.dim, input.dim());
  const auto scaled = [](const at::Tensor& own, double factor) {
    return factor == 1 ? own : own.mul_(factor);
  };
  if (move.kind == TakeShare)
    return scaled(dense_clone(shares_of(passage, input, dim)[passage.group->rank]), move.factor);

  const auto ranks = passage.group->ranks.lock();
  if (!ranks) {
    fail(
        "this {} is divided among ranks, and the Accelerator that connected them is gone. Call "
        "get_state_dict() before that is destroyed.",
        passage.layer);
  }
  // Recomputation must see the tensors being made, but not a transport at work.
  const auto communicate = [&](const auto& call) {
    const WithoutInterceptors unseen;
    ranks->require_same(fmt::format("{}'s {}, {}", passage.layer, direction, describe(input)),
                        "Ranks that divide a layer must give it the same batch.");
    call();
  };
  if (move.kind == Sum) {
    const auto sum = dense_clone(input);
    communicate([&] { ranks->all_reduce(sum, ReduceOp::Sum); });
    return scaled(sum, move.factor);
  }
  if (move.kind == SumToShare) {
    const auto rows = dense_clone(shares_of(passage, input, dim));
    const auto own = at::empty_like(rows[0]);
    communicate(
        [&] { ranks->average_rows(own.view(-1), rows.view({ranks->size(), own.numel()})); });
    return scaled(own, move.factor * ranks->size());
  }
  const auto part = input.contiguous();
  if (move.kind == Swap) {
    auto received = at::empty_like(part);
    communicate([&] {
      ranks->all_to_all(received.view({ranks->size(), -1}), part.view({ranks->size(), -1}));
    });
    return received;
  }
  auto sizes = part.sizes().vec();
  sizes[dim] *= ranks->size();
  const auto whole = at::empty(sizes, part.options());
  const auto places = shares_of(passage, whole, dim);
  const auto rows = places.is_contiguous() ? places : at::empty(places.sizes(), places.options());
  communicate([&] { ranks->all_gather(rows, part); });
  if (!rows.is_same(places)) places.copy_(rows);
  return scaled(whole, move.factor);
}

struct Exchange : torch::autograd::Function<Exchange> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const c10::IValue& held) {
    context->saved_data["passage"] = held;
    const auto& passage = static_cast<Passage&>(*held.toCapsule());
    return run_move(passage, passage.forward, input, "forward");
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const auto& passage = static_cast<Passage&>(*context->saved_data["passage"].toCapsule());
    if (at::GradMode::is_enabled() && gradients[0].requires_grad())
      fail("a divided {} cannot be differentiated twice", passage.layer);
    return {run_move(passage, passage.backward, gradients[0], "backward"), {}};
  }
};

}  // namespace

std::shared_ptr<TensorGroup> make_tensor_group(const Job& job,
                                               std::optional<int64_t> sequence_dim) {
  const auto& ranks = job.groups.tensor;
  return std::make_shared<TensorGroup>(
      TensorGroup{ranks, ranks->rank(), ranks->size(), sequence_dim});
}

void share_generators(const Job& job) {
  for (const c10::Device device : {c10::Device(at::kCPU), job.state.device}) {
    for (const auto& ranks : {job.groups.tensor, job.groups.context}) {
      if (ranks->size() == 1) continue;
      const GeneratorState generator(default_generator(device));
      ranks->broadcast(generator.state(), 0);
      generator.restore();
    }
  }
}

void require_same_input(const TensorGroup& group, std::string_view layer, const at::Tensor& input) {
  constexpr int64_t first_inputs = 16;
  constexpr int64_t interval = 101;  // A prime, so that each layer has its turn.
  constexpr int roundings = 1024;
  const auto ranks = group.ranks.lock();
  const int64_t number = group.inputs++;
  if (!ranks || (number >= first_inputs && number % interval != 0)) return;
  const WithoutInterceptors unseen;
  constexpr std::string_view remedy = "Ranks that divide a layer must give it the same batch.";
  ranks->require_same(fmt::format("{}'s input, {}", layer, describe(input)), remedy);
  if (const auto rank = find_rank_apart(*ranks, input, roundings)) {
    fail(
        "{} was given different values on rank {} and rank {}. {} Use a prepared DataLoader, or "
        "choose data and seeds by state().mesh.data_rank().",
        layer, ranks->membership().job_ranks[0], *rank, remedy);
  }
}

at::Tensor exchange(const std::shared_ptr<const TensorGroup>& group, std::string_view layer,
                    const at::Tensor& input, Move forward, Move backward) {
  if (forward.kind == Move::Kind::Keep || forward.kind == Move::Kind::TakeShare)
    require_same_input(*group, layer, input);
  auto passage = c10::make_intrusive<Passage>();
  passage->group = group;
  passage->layer = layer;
  passage->forward = forward;
  passage->backward = backward;
  return Exchange::apply(input, c10::IValue::make_capsule(std::move(passage)));
}

}  // namespace accel::detail
