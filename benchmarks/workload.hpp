#pragma once

#include "gpt_model.hpp"

struct Workload {
  torch::nn::Sequential model;
  torch::Tensor inputs, targets;
  int repeats = 0;
};

inline Workload make_workload(std::string_view name) {
  using namespace torch::nn;
  if (name == "mlp") {
    return {Sequential(Linear(784, 512), ReLU(), Linear(512, 256), ReLU(), Linear(256, 10)),
            torch::randn({64, 784}), torch::randint(10, {64}, torch::kLong), 300};
  }
  if (name == "billion") {
    const example::GptSize size{
        .vocabulary = 32768, .context = 2048, .width = 2048, .heads = 16, .layers = 20};
    const auto tokens = torch::randint(size.vocabulary, {4, size.context}, torch::kLong);
    return {Sequential(example::Gpt(size)), tokens, tokens.roll(-1, 1), 5};
  }
  if (name != "gpt" && name != "big") throw std::invalid_argument("no such workload");
  const bool big = name == "big";
  const auto size = big ? example::GptSize{.context = 64, .width = 768, .heads = 12, .layers = 12}
                        : example::GptSize{.context = 128, .width = 256, .heads = 4, .layers = 4};
  const auto tokens = torch::randint(size.vocabulary, {big ? 1 : 2, size.context}, torch::kLong);
  return {Sequential(example::Gpt(size)), tokens, tokens.roll(-1, 1), big ? 5 : 20};
}
