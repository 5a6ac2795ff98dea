#include "parallel/sequence/block_attention.hpp"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/report.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t heads_dim = 1;
constexpr int64_t positions_dim = 2;

at::ScalarType summing_dtype(const at::Tensor& tensor) {
  return c10::promoteTypes(tensor.scalar_type(), at::kFloat);
}

// One chunk of queries with one chunk of keys.
struct AttentionBlock {
  at::Tensor query, key, value;
  bool is_causal;
  double scale;

  [[nodiscard]] bool has_kernel() const {
    return query.is_cpu() && value.size(-1) == query.size(-1);
  }
  [[nodiscard]] at::Tensor wide(const at::Tensor& tensor) const {
    return tensor.to(summing_dtype(query));
  }
  [[nodiscard]] at::Tensor scores() const {
    at::Tensor all = at::matmul(wide(query), wide(key).mT()).mul_(scale);
    if (!is_causal) return all;
    return all.masked_fill_(at::ones(all.sizes().slice(2), all.options().dtype(at::kBool)).triu_(1),
                            -std::numeric_limits<double>::infinity());
  }

  // The result, and the logarithm of each row's softmax denominator.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> forward() const {
    if (has_kernel())
      return at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, {},
                                                             scale);
    const at::Tensor all = scores();
    return {at::matmul(all.softmax(-1), wide(value)), all.logsumexp(-1)};
  }

  // `result` and `log_sums` are those over all keys.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor, at::Tensor> backward(
      const at::Tensor& gradient, const at::Tensor& result, const at::Tensor& log_sums) const {
    if (has_kernel()) {
      return at::_scaled_dot_product_flash_attention_for_cpu_backward(
          gradient, query, key, value, result, log_sums, 0, is_causal, {}, scale);
    }
    const at::Tensor weights = scores().sub_(log_sums.unsqueeze(-1)).exp_();
    const at::Tensor of_scores = at::matmul(wide(gradient), wide(value).mT())
                                     .sub_((wide(gradient) * result).sum(-1, /*keepdim=*/true))
                                     .mul_(weights)
                                     .mul_(scale);
    return {at::matmul(of_scores, wide(key)), at::matmul(of_scores.mT(), wide(query)),
            at::matmul(weights.mT(), wide(gradient))};
  }
};

// A rank's keys and values travel as one tensor, side by side in its last dim.
class BlockPass {
 public:
  BlockPass(const BlockAttention& how, const at::Tensor& query, const at::Tensor& key,
            const at::Tensor& value, std::string_view direction)
      : how_(how),
        ranks_(how.positions->group()->ranks.lock()),
        query_(query.stride(-1) == 1 ? query : query.contiguous()),
        own_(how.positions->padded(at::cat({key, value}, -1), positions_dim).contiguous()) {
    if (!ranks_) fail("the Accelerator that divided this model's sequence is gone");
    const WithoutInterceptors unseen;
    ranks_->require_same(fmt::format("attention's {}, {}{}", direction, describe(own_),
                                     how.is_causal ? ", causal" : ""),
                         "Ranks that divide a sequence must get the same batch.");
  }

  /// Gets a block, its queries' place among this rank's, and where to add its keys' gradients.
  using Visit = c10::function_ref<void(const AttentionBlock&, Range, const at::Tensor&)>;

  /// With `has_gradients`, returns that of this rank's keys and values.
  [[nodiscard]] at::Tensor run(bool has_gradients, Visit visit) const {
    const int size = ranks_->size();
    const auto sums_like = [&](const at::Tensor& tensor) {
      return has_gradients ? at::zeros_like(tensor, summing_dtype(tensor)) : at::Tensor();
    };
    if (how_.by_ring) {
      at::Tensor held = own_;
      at::Tensor sums = sums_like(held);
      for (int step = 0; step < size; ++step) {
        visit_rank((ranks_->rank() + size - step) % size, held, sums, visit);
        if (step + 1 < size) held = pass_on(held);
        if (has_gradients) sums = pass_on(sums);
      }
      return sums;
    }
    auto sizes = own_.sizes().vec();
    sizes.insert(sizes.begin(), size);
    const at::Tensor all = at::empty(sizes, own_.options());
    const at::Tensor sums = sums_like(all);
    communicate([&] { ranks_->all_gather(all, own_); });
    for (int rank = 0; rank < size; ++rank)
      visit_rank(rank, all[rank], has_gradients ? sums[rank] : sums, visit);
    if (!has_gradients) return {};
    const at::Tensor mean = at::empty_like(sums[0]);
    communicate([&] { ranks_->average_rows(mean.view(-1), sums.view({size, -1})); });
    return mean.mul_(size);
  }

 private:
  static void communicate(c10::function_ref<void()> call) {
    const WithoutInterceptors unseen;
    call();
  }

  // A send may block, so every other rank receives first.
  [[nodiscard]] at::Tensor pass_on(const at::Tensor& tensor) const {
    at::Tensor received = at::empty_like(tensor);
    const int rank = ranks_->rank();
    const int size = ranks_->size();
    communicate([&] {
      if (rank % 2 == 0) ranks_->send(tensor, (rank + 1) % size);
      ranks_->receive(received, (rank + size - 1) % size);
      if (rank % 2 == 1) ranks_->send(tensor, (rank + 1) % size);
    });
    return received;
  }

  void visit_rank(int rank, const at::Tensor& held, const at::Tensor& sums, Visit visit) const {
    const int64_t width = query_.size(-1);
    int64_t first_key = 0;
    for (const Range keys : how_.positions->chunks(rank)) {
      const auto chunk_of = [&](const at::Tensor& all) {
        return all.defined() ? all.narrow(positions_dim, first_key, keys.size()) : all;
      };
      const int64_t repeats = query_.size(heads_dim) / held.size(heads_dim);
      const at::Tensor pairs =
          repeats > 1 ? chunk_of(held).repeat_interleave(repeats, heads_dim) : chunk_of(held);
      Range place;
      for (const Range queries : how_.positions->chunks(ranks_->rank())) {
        place = {place.end, place.end + queries.size()};
        if (how_.is_causal && keys.begin > queries.begin) continue;
        visit({.query = query_.slice(positions_dim, place.begin, place.end),
               .key = pairs.slice(-1, 0, width),
               .value = pairs.slice(-1, width),
               .is_causal = how_.is_causal && keys.begin == queries.begin,
               .scale = how_.scale},
              place, chunk_of(sums));
      }
      first_key += keys.size();
    }
  }

  const BlockAttention& how_;
  std::shared_ptr<Communicator> ranks_;
  at::Tensor query_;
  at::Tensor own_;
};

at::Tensor rows_at(const at::Tensor& tensor, Range place) {
  return tensor.slice(positions_dim, place.begin, place.end);
}

struct HeldBlockAttention final : torch::CustomClassHolder {
  BlockAttention how;
};

struct BlockAttentionNode : torch::autograd::Function<BlockAttentionNode> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const BlockAttention& how) {
    const auto options = query.options().dtype(summing_dtype(query));
    // In the kernels' memory order, in which joining the heads needs no copy.
    at::Tensor result =
        at::zeros({query.size(0), query.size(2), query.size(1), value.size(3)}, options)
            .transpose(1, 2);
    const at::Tensor log_sums =
        at::full(query.sizes().slice(0, 3), -std::numeric_limits<double>::infinity(), options);
    static_cast<void>(
        BlockPass(how, query, key, value, "forward")
            .run(false, [&](const AttentionBlock& block, Range place, const at::Tensor& /*sums*/) {
              const auto [own, own_sums] = block.forward();
              const at::Tensor joined = at::logaddexp(rows_at(log_sums, place), own_sums);
              rows_at(result, place)
                  .lerp_(block.wide(own), (own_sums - joined).exp().unsqueeze(-1));
              rows_at(log_sums, place).copy_(joined);
            }));
    result = untracked(result.to(query.scalar_type()));
    context->save_for_backward({query, key, value, result, log_sums});
    auto held = c10::make_intrusive<HeldBlockAttention>();
    held->how = how;
    context->saved_data["how"] = c10::IValue::make_capsule(std::move(held));
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (at::GradMode::is_enabled()) fail("attention under cp_size cannot be differentiated twice");
    const auto& how = static_cast<HeldBlockAttention&>(*context->saved_data["how"].toCapsule()).how;
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& query = saved[0];
    const auto plain = suspend_autocast(query.device().type());
    const at::Tensor of_query = at::zeros_like(query, summing_dtype(query));
    const at::Tensor of_pairs =
        BlockPass(how, query, saved[1], saved[2], "backward")
            .run(true,
                 [&](const AttentionBlock& block, Range place, const at::Tensor& sums) {
                   const auto [queries, keys, values] =
                       block.backward(rows_at(gradients[0], place), rows_at(saved[3], place),
                                      rows_at(saved[4], place));
                   rows_at(of_query, place).add_(queries);
                   sums.add_(block.wide(at::cat({keys, values}, -1))
                                 .unflatten(heads_dim, {sums.size(heads_dim), -1})
                                 .sum(heads_dim + 1));
                 })
            .narrow(positions_dim, 0, query.size(positions_dim));
    return {
        of_query, of_pairs.slice(-1, 0, query.size(-1)), of_pairs.slice(-1, query.size(-1)), {}};
  }
};

}  // namespace

at::Tensor attend_by_blocks(const BlockAttention& how, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value) {
  const auto plain = suspend_autocast(query.device().type());
  return BlockAttentionNode::apply(query, key, value, how);
}

}  // namespace accel::detail
