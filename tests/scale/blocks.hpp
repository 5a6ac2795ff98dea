// A model with the weights of Llama, and only such operators as also run without storage.
#pragma once

#include <torch/torch.h>

namespace accel::tests {

struct LlamaSize {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t hidden = 0;
  int64_t layers = 0;
  c10::Device device = c10::kCPU;
};

/// A matrix if it has two sizes, and else a norm's scale.
struct FactorImpl : torch::nn::Module {
  FactorImpl(at::IntArrayRef sizes, c10::Device device)
      : weight(register_parameter("weight", at::full(sizes, 0.01, at::device(device)))) {}
  // NOLINTNEXTLINE(*-make-member-function-const): a Sequential takes no const forward.
  at::Tensor forward(const at::Tensor& x) {
    return weight.dim() == 2 ? at::mm(x, weight) : x * weight;
  }
  at::Tensor weight;
};
TORCH_MODULE(Factor);

struct LlamaBlockImpl : torch::nn::Module {
  explicit LlamaBlockImpl(const LlamaSize& size) {
    const auto add = [&](const char* name, at::IntArrayRef sizes) {
      parts.emplace(name, register_module(name, Factor(sizes, size.device)));
    };
    for (const char* name : {"q", "k", "v", "o"}) add(name, {size.width, size.width});
    for (const char* name : {"gate", "up"}) add(name, {size.width, size.hidden});
    add("down", {size.hidden, size.width});
    for (const char* name : {"input_norm", "mlp_norm"}) add(name, {size.width});
  }

  at::Tensor forward(at::Tensor x) {
    const auto apply = [&](const char* name, const at::Tensor& input) {
      return parts.at(name)->forward(input);
    };
    auto normed = apply("input_norm", x);
    const auto query = apply("q", normed);
    const auto scores = query * apply("k", normed);
    x = x + apply("o", scores * apply("v", normed));
    normed = apply("mlp_norm", x);
    const auto gate = apply("gate", normed);
    return x + apply("down", gate * apply("up", normed));
  }

  std::map<std::string, Factor> parts;
};
TORCH_MODULE(LlamaBlock);

/// From [rows, vocabulary] to the same.
inline torch::nn::Sequential make_llama(const LlamaSize& size) {
  torch::nn::Sequential net(Factor(at::IntArrayRef{size.vocabulary, size.width}, size.device));
  for (int64_t layer = 0; layer < size.layers; ++layer) net->push_back(LlamaBlock(size));
  net->push_back(Factor(at::IntArrayRef{size.width}, size.device));
  net->push_back(Factor(at::IntArrayRef{size.width, size.vocabulary}, size.device));
  return net;
}

}  // namespace accel::tests
