#include "support/untouched.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

namespace accel::tests {
namespace {

namespace nn = torch::nn;
using Mask = AttentionShape::Mask;

constexpr int64_t head_width = 3;
constexpr int64_t longest = 16;

std::shared_ptr<TokenModel> made_with_seed(const MakeModel& make, int seed, at::ScalarType dtype) {
  torch::manual_seed(seed);
  auto model = make();
  model->to(dtype);
  return model;
}

}  // namespace

DecoderBlock::DecoderBlock(const AttentionShape& own) : shape(own) {
  constexpr int64_t width = TokenModel::width;
  const auto linear = [&](const char* name, int64_t inputs, int64_t outputs, bool has_bias) {
    return register_module(name, nn::Linear(nn::LinearOptions(inputs, outputs).bias(has_bias)));
  };
  norm = register_module("norm", nn::LayerNorm(std::vector{width}));
  query = linear("query", width, shape.heads * head_width, true);
  key = linear("key", width, shape.key_heads * head_width, false);
  value = linear("value", width, shape.key_heads * shape.value_width, true);
  out = linear("out", shape.heads * shape.value_width, width, true);
  gate = linear("gate", width, 16, false);
  up = linear("up", width, 16, true);
  down = linear("down", 16, width, true);
  if (shape.mask == Mask::Learned)
    bias = register_parameter("bias", torch::randn({shape.heads, longest, longest}));
}

at::Tensor DecoderBlock::forward(at::Tensor x) {
  const int64_t length = x.size(1);
  const auto by_head = [&](const at::Tensor& all, int64_t heads) {
    return all.view({x.size(0), length, heads, -1}).transpose(1, 2);
  };
  const at::Tensor normed = norm(x);
  const at::Tensor queries = by_head(query(normed), shape.heads);
  const at::Tensor keys = by_head(key(normed), shape.key_heads);
  const at::Tensor values = by_head(value(normed), shape.key_heads);
  const at::Tensor causal = at::ones({length, length}, x.options().dtype(at::kBool)).tril();
  std::optional<at::Tensor> mask;
  if (shape.mask == Mask::DenseCausal) mask = causal;
  if (shape.mask == Mask::Window) mask = causal.triu(-2);
  if (shape.mask == Mask::Learned) mask = bias.narrow(1, 0, length).narrow(2, 0, length);
  const double dropout = is_training() ? shape.dropout : 0;
  const at::Tensor mixed =
      shape.is_written_out ? (queries.matmul(keys.transpose(-2, -1)) / std::sqrt(queries.size(-1)))
                                 .masked_fill(~causal, -INFINITY)
                                 .softmax(-1)
                                 .matmul(values)
                           : at::scaled_dot_product_attention(queries, keys, values, mask, dropout,
                                                              shape.mask == Mask::Causal, {},
                                                              shape.heads != shape.key_heads);
  x = x + out(mixed.transpose(1, 2).contiguous().view({x.size(0), length, -1}));
  return x + down(at::dropout(at::silu(gate(x)) * up(x), dropout, is_training()));
}

Decoder::Decoder(const AttentionShape& shape, Between own_between)
    : between(std::move(own_between)),
      table(register_module("table", nn::Embedding(vocabulary, width))),
      positions(register_parameter("positions", torch::randn({longest, width}))) {
  for (int block = 0; block < 4; ++block) blocks->push_back(std::make_shared<DecoderBlock>(shape));
  register_module("blocks", blocks);
}

at::Tensor Decoder::forward(const at::Tensor& tokens) {
  ++calls;
  const at::Tensor first = table(tokens) + positions.narrow(0, 0, tokens.size(1));
  at::Tensor x = first;
  for (size_t index = 0; index < blocks->size(); ++index) {
    x = blocks->at<DecoderBlock>(index).forward(x);
    if (index == 1 && between) x = between(*this, x);
  }
  return at::linear((x + first).tanh(), table->weight);
}

MakeModel decoder(const AttentionShape& shape, const Decoder::Between& between) {
  return [=] { return std::make_shared<Decoder>(shape, between); };
}

Batch sequences_at(int64_t index, int64_t length) {
  const auto generator = at::detail::createCPUGenerator(index);
  const auto both = at::randint(TokenModel::vocabulary, {2, 8, length}, generator, at::kLong);
  return {both[0], both[1]};
}

at::Tensor sequence_loss(const at::Tensor& logits, const at::Tensor& target) {
  return nn::functional::cross_entropy(logits.flatten(0, 1), target.flatten());
}

Batch UntouchedTest::own_rows(const Batch& all) const {
  return {on_device(accelerator->split_between_processes(all.data)),
          on_device(accelerator->split_between_processes(all.target))};
}

Numbers UntouchedTest::sizes_of(const std::string& weight) const {
  return net->named_parameters()[weight].sizes().vec();
}

AssertionResult UntouchedTest::trains_like_one_process(const Options& options,
                                                       const MakeModel& make,
                                                       const Numbers& lengths, double tolerance) {
  restart(options);
  const auto plain = made_with_seed(make, 0, at::kDouble);
  const auto plain_optimizer = make_sgd(plain->parameters());
  net = made_with_seed(make, rank, tolerance > 1e-6 ? at::kFloat : at::kDouble);
  const auto sgd = make_sgd(net->parameters());
  const auto [model, optimizer] = accelerator->prepare(net, *sgd);
  const auto compare = [&](const at::Tensor& actual, const at::Tensor& expected) {
    return close(actual.to(at::kDouble), expected, tolerance);
  };
  const auto loss_on = [&, &prepared = model](const Batch& own) {
    if (options.pp_size > 1) return accelerator->pipeline_step(prepared, own, sequence_loss);
    const at::Tensor loss = sequence_loss(prepared(own.data), own.target);
    if (loss.requires_grad()) accelerator->backward(loss);
    return loss;
  };

  for (int64_t index = 0; index < 2 * std::ssize(lengths); ++index) {
    const bool trains = index % 2 == 0;
    const at::AutoGradMode gradients(trains);
    plain->train(trains);
    net->train(trains);
    const Batch all = sequences_at(index, lengths[index / 2]);
    const at::Tensor expected = sequence_loss(plain->forward(all.data), all.target);
    const at::Tensor loss = accelerator->reduce(loss_on(own_rows(all)).detach(), Reduction::Mean);
    if (auto same = compare(loss, expected); !same) return same << " (loss " << index << ")";
    if (!trains) continue;
    expected.backward();
    const double norm = nn::utils::clip_grad_norm_(plain->parameters(), 1);
    auto same = compare(accelerator->clip_grad_norm_(net->parameters(), 1),
                        at::scalar_tensor(norm, at::kDouble));
    if (!same) return same << " (norm " << index << ")";
    plain_optimizer->step();
    plain_optimizer->zero_grad();
    optimizer.step();
    optimizer.zero_grad();
  }
  const auto state = accelerator->get_state_dict(model);
  for (const auto& named : {plain->named_parameters(), plain->named_buffers()}) {
    for (const auto& item : named) {
      if (auto same = compare(state[item.key()], item->to(at::kDouble)); !same)
        return same << " (" << item.key() << ")";
    }
  }
  return AssertionResult(true);
}

}  // namespace accel::tests
