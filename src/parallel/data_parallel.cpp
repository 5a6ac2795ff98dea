#include "parallel/data_parallel.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/report.hpp"
#include "comm/operations.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

std::vector<at::Tensor> tensors_of(const NamedTensors& named) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(named.size());
  for (const auto& [name, tensor] : named) tensors.push_back(tensor);
  return tensors;
}

}  // namespace

DataParallel::DataParallel(std::shared_ptr<Communicator> ranks, c10::Device device,
                           GradientReducer::Settings settings)
    : ranks_(std::move(ranks)),
      device_(device),
      reducer_(std::make_shared<GradientReducer>(ranks_, settings)) {}

Replicas DataParallel::replicas() {
  std::erase_if(replicas_, [](const auto& replica) { return replica.expired(); });
  return {replicas_.begin(), replicas_.end()};
}

std::vector<Parameter*> DataParallel::parameters() {
  std::vector<Parameter*> all;
  for (const auto& replica : replicas()) {
    for (const auto& parameter : replica->parameters) all.push_back(parameter.get());
  }
  return all;
}

std::shared_ptr<Replica> DataParallel::replicate(std::string_view call,
                                                 const NamedTensors& parameters,
                                                 std::function<NamedTensors()> buffers) {
  auto replica = std::make_shared<Replica>();
  std::unordered_map<void*, std::shared_ptr<Replica>> owners;
  for (const auto& owner : replicas()) {
    for (const auto& parameter : owner->parameters) owners[identity(parameter->weight)] = owner;
  }

  std::string signature(call);
  std::vector<at::Tensor> fresh;
  const auto take = [&](const std::string& name, const at::Tensor& tensor) {
    if (tensor.device() != device_ || tensor.layout() != at::kStrided) {
      fail("{} needs dense tensors on {}, but {} is a {} tensor on {}", call, device_.str(), name,
           c10::str(tensor.layout()), tensor.device().str());
    }
    signature += fmt::format(", {} {}", name, describe(tensor));
    // Gradients travel in memory order.
    if (!tensor.is_contiguous()) signature += c10::str(" strides ", tensor.strides());
    fresh.push_back(tensor);
  };
  for (const auto& [name, weight] : parameters) {
    const auto [entry, is_new] = owners.try_emplace(identity(weight), replica);
    if (!is_new) {
      if (entry->second != replica && std::ranges::count(replica->owners, entry->second) == 0) {
        replica->owners.push_back(entry->second);
      }
      continue;
    }
    if (!weight.is_leaf()) {
      fail(
          "{} found that {} was computed from another tensor, so it never gets a gradient. Use "
          "Module::to() rather than Tensor::to() on a parameter.",
          call, name);
    }
    take(name, weight);
    Parameter& parameter = *replica->parameters.emplace_back(std::make_unique<Parameter>());
    parameter.name = name;
    parameter.weight = weight;
    parameter.hook =
        std::make_unique<GradientHook>(weight, [reducer = std::weak_ptr(reducer_), &parameter] {
          if (const auto alive = reducer.lock()) alive->on_gradient(parameter);
        });
  }
  if (buffers) {
    for (const auto& [name, buffer] : buffers()) take(name, buffer);
    replica->buffers = [buffers = std::move(buffers)] { return tensors_of(buffers()); };
  }

  ranks_->require_same(signature, "Build the same model on all ranks.");
  copy_from_first_rank(*ranks_, fresh);
  replicas_.push_back(replica);
  return replica;
}

void DataParallel::lower_weights(const ModelTensors& model, at::ScalarType dtype) {
  const auto lowerable = find_lowerable(model);
  for (Parameter* parameter : parameters()) {
    if (!lowerable.contains(identity(parameter->weight))) continue;
    parameter->master = std::make_unique<MasterWeight>(parameter->weight, dtype);
  }
}

std::vector<Parameter*> DataParallel::parameters_of(std::span<const at::Tensor> weights) {
  std::unordered_set<void*> chosen;
  for (const auto& weight : weights) chosen.insert(identity(weight));
  auto found = parameters();
  std::erase_if(found, [&](Parameter* known) { return !chosen.contains(identity(known->weight)); });
  return found;
}

void DataParallel::average_weights(const std::vector<Parameter*>& parameters) {
  std::vector<at::Tensor> values;
  std::vector<Parameter*> trainable;
  for (Parameter* parameter : parameters) {
    if (!parameter->weight.requires_grad()) continue;
    trainable.push_back(parameter);
    values.push_back(parameter->exact_values());
  }
  ranks_->require_same(fmt::format("the averaging of weights, {} tensors", values.size()),
                       "Train the same weights on all ranks.");
  average_in_place(*ranks_, values);
  for (const Parameter* parameter : trainable) {
    bump_version(parameter->weight);
    if (parameter->master) parameter->master->publish();
  }
}

void DataParallel::drop_gradients() {
  reducer_->settle();
  for (Parameter* parameter : parameters()) {
    parameter->weight.mutable_grad().reset();
    parameter->set_aside.reset();
    parameter->touched = false;
  }
}

void DataParallel::reduce_gradients(const std::function<void()>& backward, double loss_scale) {
  if (gradient_ranks().size() == 1) {
    backward();
    for (Parameter* parameter : parameters()) parameter->touched = false;
    return;
  }
  reducer_->begin(replicas(), loss_scale);
  try {
    backward();
  } catch (...) {
    reducer_->abandon();
    throw;
  }
  reducer_->finish();
}

void DataParallel::broadcast_buffers() {
  if (ranks_->size() == 1) return;
  std::vector<at::Tensor> buffers;
  size_t bytes = 0;
  for (const auto& replica : replicas()) {
    if (!replica->buffers) continue;
    for (const auto& buffer : replica->buffers()) bytes += buffers.emplace_back(buffer).nbytes();
  }
  if (buffers.empty()) return;
  ranks_->require_same(fmt::format("the broadcast of buffers, {} bytes", bytes),
                       "Keep buffers the same size on all ranks, or set broadcast_buffers=false.");
  copy_from_first_rank(*ranks_, buffers);
}

bool DataParallel::has_local_gradients() {
  return std::ranges::any_of(parameters(), [&](const Parameter* parameter) {
    // One process has no slots to compare with.
    return gradient_ranks().size() == 1 ? parameter->touched && parameter->weight.grad().defined()
                                        : parameter->has_local_gradient();
  });
}

void DataParallel::distrust_gradients() {
  for (Parameter* parameter : parameters()) parameter->touched = true;
}

void DataParallel::set_gradients_aside() {
  for (Parameter* parameter : parameters()) {
    parameter->set_aside = std::exchange(parameter->weight.mutable_grad(), {});
    parameter->touched = false;
  }
}

void DataParallel::scale_gradients(double factor) {
  for (const Parameter* parameter : parameters()) {
    if (parameter->weight.grad().defined()) parameter->weight.mutable_grad().mul_(factor);
  }
}

void DataParallel::restore_gradients() {
  for (Parameter* parameter : parameters()) {
    auto earlier = std::exchange(parameter->set_aside, {});
    if (!earlier.defined()) continue;
    at::Tensor& gradient = parameter->weight.mutable_grad();
    gradient = gradient.defined() ? gradient.add_(earlier) : earlier;
    parameter->touched = true;
  }
}

void DataParallel::drop_set_aside(std::span<const at::Tensor> weights) {
  for (Parameter* parameter : parameters_of(weights)) parameter->set_aside.reset();
}

std::optional<std::string> DataParallel::find_cleared_gradient() {
  for (const Parameter* parameter : parameters()) {
    if (parameter->touched && !parameter->weight.grad().defined()) return parameter->name;
  }
  return std::nullopt;
}

}  // namespace accel::detail
