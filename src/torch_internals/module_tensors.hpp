#pragma once

#include <torch/nn/module.h>

#include <vector>

namespace accel::detail {

/// The identities of all parameters and buffers. It builds no names, so it can run in every step.
std::vector<void*> tensor_identities(const torch::nn::Module& module);

void unregister_parameter(torch::nn::Module& module, const std::string& name);

}  // namespace accel::detail
