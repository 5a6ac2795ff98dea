#include "comm/gpu/staging_communicator.hpp"

#include <ATen/ops/empty.h>

#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

at::Tensor host_buffer_for(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor : at::empty(tensor.sizes(), tensor.scalar_type());
}

void copy_to_device(const at::Tensor& tensor, const at::Tensor& staged) {
  if (!tensor.is_cpu()) untracked(tensor).copy_(staged);
}

}  // namespace

void StagingCommunicator::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  const auto staged = tensor.cpu();
  host_->all_reduce(staged, op);
  copy_to_device(tensor, staged);
}

void StagingCommunicator::broadcast(const at::Tensor& tensor, int root) {
  const auto staged = rank() == root ? tensor.cpu() : host_buffer_for(tensor);
  host_->broadcast(staged, root);
  if (rank() != root) copy_to_device(tensor, staged);
}

void StagingCommunicator::all_gather(const at::Tensor& whole, const at::Tensor& part) {
  const auto staged = host_buffer_for(whole);
  host_->all_gather(staged, part.cpu());
  copy_to_device(whole, staged);
}

void StagingCommunicator::all_to_all(const at::Tensor& received, const at::Tensor& sent) {
  const auto staged = host_buffer_for(received);
  host_->all_to_all(staged, sent.cpu());
  copy_to_device(received, staged);
}

void StagingCommunicator::send(const at::Tensor& tensor, int destination) {
  host_->send(tensor.cpu(), destination);
}

void StagingCommunicator::receive(const at::Tensor& tensor, int source) {
  const auto staged = host_buffer_for(tensor);
  host_->receive(staged, source);
  copy_to_device(tensor, staged);
}

std::shared_ptr<Communicator> StagingCommunicator::split(int color) {
  return std::make_shared<StagingCommunicator>(host_->split(color));
}

}  // namespace accel::detail
