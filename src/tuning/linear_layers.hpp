// A model's linear layers, and the calls by which they compute.
#pragma once

#include <accel/detail/model_tensors.hpp>

#include <optional>

#include "torch_internals/operator_hooks.hpp"

namespace accel::detail {

struct LinearLayer {
  std::string path;
  at::Tensor weight;
  /// Empty for TorchScript.
  std::weak_ptr<torch::nn::Module> module{};
  /// Whether the weight is inputs x outputs, as in transformers' `Conv1D`.
  bool is_transposed = false;
  /// Whether it is the last linear layer, and outside the repeated blocks.
  bool is_output = false;
  /// Whether another module has the weight too.
  bool is_tied = false;
};

/// Each once, in the model's order.
std::vector<LinearLayer> find_linear_layers(const ModelTensors& model);

/// A model without modules counts as training while gradients are on.
bool is_in_training(const std::weak_ptr<torch::nn::Module>& module);

/// A product of activations with a whole matrix, in a forward. `torch::nn::Linear` calls `addmm` or
/// `matmul` on a transposed view, and an exported model `linear`.
struct LinearCall {
  static std::vector<std::string> operators() { return {"linear", "addmm", "mm", "matmul"}; }
  static std::optional<LinearCall> of(const HookedCall& call);

  /// The places of the operands in the call.
  c10::IValue* input;
  c10::IValue* matrix;
  /// Whether `matrix` is inputs x outputs.
  bool takes_transposed;
  /// What `matrix` is, or is a view of, and whether that is inputs x outputs.
  at::Tensor weight;
  bool is_transposed;
  /// Undefined if there is none.
  at::Tensor bias{};
};

}  // namespace accel::detail
