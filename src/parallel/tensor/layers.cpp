// Where the sequence is split, gradients are `size` times as large as in one process. A weight that
// is whole on all ranks then gets its true gradient as their mean, wherever in the model it is.
#include "parallel/tensor/layers.hpp"

#include <torch/nn/functional/loss.h>

#include <numeric>

#include "base/report.hpp"
#include "torch_internals/tensors.hpp"

namespace accel {
namespace {

using detail::fail;
using detail::Move;
using enum Move::Kind;
using Group = std::shared_ptr<const detail::TensorGroup>;

template <typename Base, typename Layer>
std::shared_ptr<torch::nn::Module> clone_layer(const Layer& layer,
                                               const std::optional<at::Device>& device) {
  auto copy = std::make_shared<Layer>(layer);
  static_cast<Base&>(*copy) = static_cast<Base&>(*layer.Base::clone(device));
  return copy;
}

at::Tensor enter_columns(const Group& group, std::string_view layer, const at::Tensor& input) {
  const auto dim = group->sequence_dim;
  if (!dim) return exchange(group, layer, input, {}, {Sum});
  return exchange(group, layer, input, {Gather, *dim}, {SumToShare, *dim, 1.0 * group->size});
}

at::Tensor gather_sequence(const Group& group, std::string_view layer, const at::Tensor& input) {
  if (!group || !group->sequence_dim) return input;
  const int64_t dim = *group->sequence_dim;
  return exchange(group, layer, input, {Gather, dim}, {TakeShare, dim, 1.0 * group->size});
}

// A new first dim has each rank's tensor.
at::Tensor stack_ranks(const Group& group, std::string_view layer, const at::Tensor& own) {
  return exchange(group, layer, own.unsqueeze(0), {Gather, 0}, {TakeShare, 0});
}

// No rank would find such an index among its own, so none would complain.
void require_below(const at::Tensor& indices, int64_t count, const char* message) {
  const auto holds = ((indices >= 0) & (indices < count)).all();
  if (!holds.is_cpu()) return at::_assert_async(holds, message);
  if (!holds.item<bool>()) fail("{}, which has {} entries", message, count);
}

struct OwnIndices {
  at::Tensor local;
  at::Tensor is_foreign;
};

OwnIndices own_indices(const at::Tensor& indices, int64_t share, int rank) {
  const auto shifted = indices - (share * rank);
  auto is_foreign = (shifted < 0) | (shifted >= share);
  return {shifted.masked_fill(is_foreign, 0), is_foreign};
}

}  // namespace

void detail::refuse_archive_of_slices() {
  fail(
      "this model is divided among tp_size ranks, so torch::save and torch::load would see only "
      "one rank's slices. Use save_model() and load_checkpoint_in_model(), or load before "
      "prepare().");
}

ColumnParallelLinearImpl::ColumnParallelLinearImpl(const torch::nn::LinearOptions& linear,
                                                   ColumnParallelOptions parallel)
    : Divisible(linear), parallel_options(std::move(parallel)) {
  auto& parts = parallel_options.parts;
  if (parts.empty()) parts = {options.out_features()};
  if (std::reduce(parts.begin(), parts.end()) != options.out_features() ||
      std::ranges::min(parts) < 1) {
    fail("a ColumnParallelLinear's parts {} must be positive, and add up to its {} out_features",
         c10::str(at::IntArrayRef(parts)), options.out_features());
  }
}

at::Tensor ColumnParallelLinearImpl::forward(const at::Tensor& input) {
  constexpr std::string_view layer = "ColumnParallelLinear";
  if (!group()) return LinearImpl::forward(input);
  auto own = LinearImpl::forward(enter_columns(group(), layer, input));
  if (!parallel_options.gather_output) return own;
  auto widths = parallel_options.parts;
  for (int64_t& width : widths) width /= group()->size;
  auto parts = stack_ranks(group(), layer, own).split_with_sizes(widths, -1);
  for (at::Tensor& part : parts) part = part.movedim(0, -2).flatten(-2);
  return parts.size() == 1 ? parts[0] : at::cat(parts, -1);
}

at::Tensor RowParallelLinearImpl::forward(const at::Tensor& input) {
  constexpr std::string_view layer = "RowParallelLinear";
  if (!group()) return LinearImpl::forward(input);
  const bool is_whole = input.size(-1) == options.in_features();
  const auto own =
      is_whole ? exchange(group(), layer, input, {TakeShare, -1}, {Gather, -1}) : input;
  const auto partial = at::linear(own, weight);
  const auto dim = group()->sequence_dim;
  const auto sum = dim ? exchange(group(), layer, partial, {SumToShare, *dim},
                                  {Gather, *dim, 1.0 / group()->size})
                       : exchange(group(), layer, partial, {Sum}, {});
  // Under autocast a float32 bias must not widen the result.
  return bias.defined() ? sum + bias.to(sum.scalar_type()) : sum;
}

at::Tensor detail::embed_by_slice(const Group& group, std::string_view layer,
                                  const at::Tensor& rows, const at::Tensor& tokens,
                                  int64_t padding_index) {
  const int64_t share = rows.size(0);
  require_same_input(*group, layer, tokens);
  require_below(tokens, share * group->size,
                fmt::format("a token is outside the {}", layer).c_str());
  const auto [local, is_foreign] = own_indices(tokens, share, group->rank);
  const int64_t padding = padding_index - (share * group->rank);
  const auto own = at::embedding(rows, local, padding >= 0 && padding < share ? padding : -1)
                       .masked_fill(is_foreign.unsqueeze(-1), 0);
  return exchange(group, layer, own, {Sum}, {});
}

at::Tensor VocabParallelEmbeddingImpl::forward(const at::Tensor& tokens) {
  const int64_t share = weight.size(0);
  if (!group() || share == options.num_embeddings()) return EmbeddingImpl::forward(tokens);
  return embed_by_slice(group(), "VocabParallelEmbedding", weight, tokens,
                        options.padding_idx().value_or(-1));
}

at::Tensor VocabParallelEmbeddingImpl::logits(const at::Tensor& input) {
  constexpr std::string_view layer = "VocabParallelEmbedding::logits";
  const bool is_whole = !group() || weight.size(0) == options.num_embeddings();
  return at::linear(
      is_whole ? gather_sequence(group(), layer, input) : enter_columns(group(), layer, input),
      weight);
}

at::Tensor SplitSequenceImpl::forward(const at::Tensor& input) {
  if (!group() || !group()->sequence_dim) return input;
  return exchange(group(), "SplitSequence", input, {TakeShare, dim},
                  {Gather, dim, 1.0 / group()->size});
}

at::Tensor GatherSequenceImpl::forward(const at::Tensor& input) {
  return gather_sequence(group(), "GatherSequence", input);
}

std::shared_ptr<torch::nn::Module> ColumnParallelLinearImpl::clone(
    const std::optional<at::Device>& device) const {
  return clone_layer<LinearImpl>(*this, device);
}

std::shared_ptr<torch::nn::Module> RowParallelLinearImpl::clone(
    const std::optional<at::Device>& device) const {
  return clone_layer<LinearImpl>(*this, device);
}

std::shared_ptr<torch::nn::Module> VocabParallelEmbeddingImpl::clone(
    const std::optional<at::Device>& device) const {
  return clone_layer<EmbeddingImpl>(*this, device);
}

at::Tensor detail::parallel_cross_entropy(
    const Group& group, bool gathers, const at::Tensor& logits, const at::Tensor& target,
    int64_t vocab_size, const torch::nn::functional::CrossEntropyFuncOptions& options) {
  constexpr std::string_view call = "vocab_parallel_cross_entropy()";
  if (options.weight().defined()) fail("{} takes no weight for classes", call);
  const int64_t share = logits.dim() > 0 ? logits.size(-1) : 0;
  const bool is_whole = share == vocab_size;
  if (share == 0 || (!is_whole && (!group || share * group->size != vocab_size)) ||
      logits.sizes().slice(0, logits.dim() - 1) != target.sizes() ||
      target.scalar_type() != at::kLong) {
    fail(
        "{} needs int64 targets, and for each the logits of {} classes or a rank's share of them, "
        "but was given the logits {} and the targets {}",
        call, vocab_size, describe(logits), describe(target));
  }
  if (!is_whole) require_same_input(*group, call, target);
  const bool reduces = !std::holds_alternative<torch::enumtype::kNone>(options.reduction());
  const auto wide = logits.to(c10::promoteTypes(logits.scalar_type(), at::kFloat));
  if (is_whole || gathers) {
    const auto whole = is_whole ? wide : exchange(group, call, wide, {Gather, -1}, {TakeShare, -1});
    const auto loss = torch::nn::functional::cross_entropy(whole.reshape({-1, vocab_size}),
                                                           target.flatten(), options);
    return reduces ? loss : loss.view(target.sizes());
  }

  const auto is_ignored = target == options.ignore_index();
  require_below(target.masked_fill(is_ignored, 0), vocab_size,
                "a target is outside the vocabulary");
  const auto [local, is_foreign] = own_indices(target, share, group->rank);
  auto chosen = wide.gather(-1, local.unsqueeze(-1)).squeeze(-1).masked_fill(is_foreign, 0);
  if (const double smoothing = options.label_smoothing(); smoothing > 0) {
    chosen = (1 - smoothing) * chosen + smoothing / static_cast<double>(vocab_size) * wide.sum(-1);
  }
  // Two numbers per token travel, in one message.
  const auto all = stack_ranks(group, call, at::stack({wide.logsumexp(-1), chosen})).unbind(1);
  auto losses = (all[0].logsumexp(0) - all[1].sum(0)).masked_fill(is_ignored, 0);
  if (!reduces) return losses;
  if (std::holds_alternative<torch::enumtype::kSum>(options.reduction())) return losses.sum();
  // This is the mean, taken by the operator from which backward() learns the count of targets.
  return at::nll_loss(-losses.reshape({-1, 1}), -is_ignored.flatten().to(at::kLong), {},
                      at::Reduction::Mean, /*ignore_index=*/-1);
}

}  // namespace accel
