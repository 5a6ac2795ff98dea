// GPT-2 in plain LibTorch, with the weight names and shapes that transformers gives it. Nothing
// here knows about accel.
#pragma once

#include <torch/torch.h>

namespace gpt2 {

struct Config {
  int64_t vocab_size = 0;
  int64_t n_positions = 0;
  int64_t n_embd = 0;
  int64_t n_head = 0;
  int64_t n_layer = 0;
  double layer_norm_epsilon = 0;
  double dropout = 0;

  [[nodiscard]] torch::nn::LayerNorm make_norm() const {
    return torch::nn::LayerNorm(torch::nn::LayerNormOptions({n_embd}).eps(layer_norm_epsilon));
  }
};

/// A linear layer whose weight is [in, out]. It starts without values.
struct Conv1DImpl : torch::nn::Module {
  Conv1DImpl(int64_t in, int64_t out)
      : weight(register_parameter("weight", torch::empty({in, out}))),
        bias(register_parameter("bias", torch::empty({out}))) {}

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    return torch::linear(x, weight.t(), bias);
  }

  torch::Tensor weight, bias;
};
TORCH_MODULE(Conv1D);

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(const Config& given) : config(given) {
    const int64_t width = config.n_embd;
    ln_1 = register_module("ln_1", config.make_norm());
    const auto attn = register_module("attn", std::make_shared<Module>());
    c_attn = attn->register_module("c_attn", Conv1D(width, 3 * width));
    attn_proj = attn->register_module("c_proj", Conv1D(width, width));
    ln_2 = register_module("ln_2", config.make_norm());
    const auto mlp = register_module("mlp", std::make_shared<Module>());
    c_fc = mlp->register_module("c_fc", Conv1D(width, 4 * width));
    mlp_proj = mlp->register_module("c_proj", Conv1D(4 * width, width));
  }

  torch::Tensor forward(torch::Tensor x) {
    const double dropout = is_training() ? config.dropout : 0;
    const auto qkv =
        c_attn(ln_1(x)).unflatten(2, {3 * config.n_head, -1}).transpose(1, 2).chunk(3, 1);
    const auto mixed = torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, dropout,
                                                           /*is_causal=*/true);
    x = x + torch::dropout(attn_proj(mixed.transpose(1, 2).flatten(2)), dropout, true);
    return x + torch::dropout(mlp_proj(torch::gelu(c_fc(ln_2(x)), "tanh")), dropout, true);
  }

  Config config;
  torch::nn::LayerNorm ln_1{nullptr}, ln_2{nullptr};
  Conv1D c_attn{nullptr}, attn_proj{nullptr}, c_fc{nullptr}, mlp_proj{nullptr};
};
TORCH_MODULE(Block);

struct ModelImpl : torch::nn::Module {
  explicit ModelImpl(const Config& config) : dropout(config.dropout) {
    const auto body = register_module("transformer", std::make_shared<Module>());
    wte = body->register_module("wte", torch::nn::Embedding(config.vocab_size, config.n_embd));
    wpe = body->register_module("wpe", torch::nn::Embedding(config.n_positions, config.n_embd));
    for (int64_t layer = 0; layer < config.n_layer; ++layer) blocks->push_back(Block(config));
    body->register_module("h", blocks);
    ln_f = body->register_module("ln_f", config.make_norm());
  }

  /// From tokens [batch, time] to logits [batch, time, vocabulary].
  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto places = torch::arange(tokens.size(1), tokens.options());
    const auto x = torch::dropout(wte(tokens) + wpe(places), dropout, is_training());
    return torch::linear(ln_f(blocks->forward(x)), wte->weight);
  }

  double dropout;
  torch::nn::Embedding wte{nullptr}, wpe{nullptr};
  torch::nn::Sequential blocks;
  torch::nn::LayerNorm ln_f{nullptr};
};
TORCH_MODULE(Model);

}  // namespace gpt2
