// The language model of gpt_model.hpp, in a form that tensor and pipeline parallelism can divide.
#pragma once

#include <accel/tensor_parallel.hpp>

#include "gpt_model.hpp"

namespace example {

struct Embed : torch::nn::Module {
  explicit Embed(const GptSize& size)
      : tokens(
            register_module("tokens", accel::VocabParallelEmbedding(size.vocabulary, size.width))),
        positions(register_parameter("positions", torch::zeros({size.context, size.width}))) {
    torch::nn::init::normal_(tokens->weight, 0, 0.02);
  }

  torch::Tensor forward(const torch::Tensor& input) {
    return split(tokens(input) + positions.narrow(0, 0, input.size(1)));
  }

  accel::VocabParallelEmbedding tokens;
  torch::Tensor positions;
  accel::SplitSequence split = register_module("split", accel::SplitSequence());
};

struct ParallelBlock : torch::nn::Module {
  explicit ParallelBlock(const GptSize& size)
      : width(size.width), head_width(size.width / size.heads) {}

  torch::Tensor forward(torch::Tensor x) {
    // A rank has only some of the heads, so their number is left open.
    const auto heads = qkv(norm1(x)).unflatten(2, {-1, head_width}).transpose(1, 2).chunk(3, 1);
    const auto mixed = torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0,
                                                           /*is_causal=*/true);
    x = x + out(mixed.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(norm2(x))));
  }

  int64_t width, head_width;
  torch::nn::LayerNorm norm1 = register_module("norm1", torch::nn::LayerNorm(std::vector{width}));
  accel::ColumnParallelLinear qkv = register_module(
      "qkv", accel::ColumnParallelLinear(
                 width, 3 * width, accel::ColumnParallelOptions{.parts = {width, width, width}}));
  accel::RowParallelLinear out = register_module("out", accel::RowParallelLinear(width, width));
  torch::nn::LayerNorm norm2 = register_module("norm2", torch::nn::LayerNorm(std::vector{width}));
  accel::ColumnParallelLinear up =
      register_module("up", accel::ColumnParallelLinear(width, 4 * width));
  accel::RowParallelLinear down =
      register_module("down", accel::RowParallelLinear(4 * width, width));
};

/// Registers the embedding once more, which ties it across the first and the last stage.
struct Head : torch::nn::Module {
  explicit Head(const accel::VocabParallelEmbedding& tied)
      : tokens(register_module("tokens", tied)),
        norm(register_module("norm",
                             torch::nn::LayerNorm(std::vector{tied->options.embedding_dim()}))) {}

  torch::Tensor forward(const torch::Tensor& x) { return tokens->logits(norm(x)); }

  accel::VocabParallelEmbedding tokens;
  torch::nn::LayerNorm norm;
};

inline torch::nn::Sequential make_parallel_gpt(const GptSize& size) {
  const auto embed = std::make_shared<Embed>(size);
  torch::nn::Sequential net(embed);
  for (int64_t layer = 0; layer < size.layers; ++layer)
    net->push_back(std::make_shared<ParallelBlock>(size));
  net->push_back(std::make_shared<Head>(embed->tokens));
  return net;
}

/// `parameters()` lists a tied weight under each name, and an optimizer would update it twice.
inline std::vector<torch::Tensor> distinct_parameters(const torch::nn::Module& net) {
  std::vector<torch::Tensor> weights;
  for (const auto& weight : net.parameters()) {
    const auto is_it = [&](const torch::Tensor& other) { return other.is_same(weight); };
    if (std::ranges::none_of(weights, is_it)) weights.push_back(weight);
  }
  return weights;
}

}  // namespace example
