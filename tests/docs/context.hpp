// The names that the manual's samples take for granted.
#pragma once

#include <accel/mpi.hpp>
#include <accel/testing.hpp>

#include <fstream>
#include <iostream>

struct NetImpl : torch::nn::Module {
  explicit NetImpl(int shape = 0);
  torch::Tensor forward(const torch::Tensor& input);

  torch::nn::Linear body, head;
};
TORCH_MODULE(Net);

struct Context {
  using Batch = torch::data::Example<>;
  using Block = NetImpl;
  using Gpt = Net;

  static torch::Tensor cross_entropy(const torch::Tensor& output, const torch::Tensor& target);
  static torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target);
  static torch::Tensor train_on(const Batch& batch);
  static void train(accel::Accelerator& accelerator, int64_t batch_size);
  static std::string generate(const Net& net, const std::string& prompt);
  static std::optional<std::string> to_our_name(const std::string& name);
  torch::Tensor attend(const torch::Tensor& input, const torch::Tensor& mask);

  accel::Accelerator accelerator;
  Net net;
  torch::nn::ModuleList blocks;
  torch::optim::AdamW adamw;
  accel::CosineDecayLR cosine;
  Batch dataset, batch;
  std::vector<Batch> own_batches;
  accel::DataLoader<Batch> data, loader;
  accel::PreparedModel<Net> model;
  accel::PreparedOptimizer optimizer;
  torch::Tensor x, y, mask;
  std::string prompt;
  MPI_Comm trainers;
  int shape, epochs;
};
