// A plain LibTorch language model. Nothing here knows about accel.
#pragma once

#include <torch/torch.h>

namespace example {

struct GptSize {
  int64_t vocabulary = 256;
  int64_t context = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t layers = 0;
};

struct LayerImpl : torch::nn::Module {
  explicit LayerImpl(const GptSize& size)
      : heads(size.heads),
        attention_norm(std::vector{size.width}),
        attention_in(size.width, 3 * size.width),
        attention_out(size.width, size.width),
        mlp(torch::nn::LayerNorm(std::vector{size.width}),
            torch::nn::Linear(size.width, 4 * size.width), torch::nn::GELU(),
            torch::nn::Linear(4 * size.width, size.width)) {
    register_module("attention_norm", attention_norm);
    register_module("attention_in", attention_in);
    register_module("attention_out", attention_out);
    register_module("mlp", mlp);
  }

  torch::Tensor forward(torch::Tensor x) {
    // Query, key and value, each [batch, head, time, width of a head].
    const auto qkv =
        attention_in(attention_norm(x)).unflatten(2, {3 * heads, -1}).transpose(1, 2).chunk(3, 1);
    const auto mixed =
        torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true);
    x = x + attention_out(mixed.transpose(1, 2).flatten(2));
    return x + mlp->forward(x);
  }

  int64_t heads;
  torch::nn::LayerNorm attention_norm;
  torch::nn::Linear attention_in, attention_out;
  torch::nn::Sequential mlp;
};
TORCH_MODULE(Layer);

struct GptImpl : torch::nn::Module {
  explicit GptImpl(const GptSize& size) : final_norm(std::vector{size.width}) {
    constexpr double spread = 0.02;
    embedding =
        register_parameter("embedding", torch::randn({size.vocabulary, size.width}) * spread);
    position = register_parameter("position", torch::randn({size.context, size.width}) * spread);
    for (int64_t layer = 0; layer < size.layers; ++layer) layers->push_back(Layer(size));
    register_module("layers", layers);
    register_module("final_norm", final_norm);
  }

  /// From tokens [batch, time] to logits [batch, time, vocabulary]. The output layer is tied to the
  /// embedding.
  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto x = torch::embedding(embedding, tokens) + position.narrow(0, 0, tokens.size(1));
    return torch::linear(final_norm(layers->forward(x)), embedding);
  }

  torch::Tensor embedding, position;
  torch::nn::Sequential layers;
  torch::nn::LayerNorm final_norm;
};
TORCH_MODULE(Gpt);

inline torch::Tensor token_loss(const torch::Tensor& logits, const torch::Tensor& targets) {
  return torch::nn::functional::cross_entropy(logits.flatten(0, -2), targets.flatten());
}

}  // namespace example
