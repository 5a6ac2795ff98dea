#include <accel/comm_hook.hpp>

#include <ATen/ops/empty.h>

#include "comm/operations.hpp"
#include "parallel/data/bucket.hpp"
#include "torch_internals/tensors.hpp"

namespace accel {

int64_t GradBucket::index() const { return bucket_->index; }

const at::Tensor& GradBucket::buffer() const { return bucket_->memory; }

std::vector<at::Tensor> GradBucket::gradients() const {
  std::vector<at::Tensor> gradients;
  gradients.reserve(bucket_->members.size());
  for (const detail::BucketSlot* member : bucket_->members) gradients.push_back(member->alias());
  return gradients;
}

std::vector<at::Tensor> GradBucket::parameters() const {
  std::vector<at::Tensor> weights;
  weights.reserve(bucket_->members.size());
  for (const auto* member : bucket_->members) weights.push_back(member->weight().local());
  return weights;
}

void GradBucket::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  ranks_->require_same("a comm hook's all_reduce(), " + detail::describe(tensor),
                       "Pass tensors of one shape on all ranks.");
  const auto dense = tensor.contiguous();
  ranks_->all_reduce(dense, detail::reduce_op(reduction));
  if (!dense.is_same(tensor)) tensor.copy_(dense);
}

at::Tensor GradBucket::all_gather(const at::Tensor& tensor) const {
  ranks_->require_same("a comm hook's all_gather(), " + detail::describe(tensor),
                       "Pass tensors of one shape on all ranks.");
  auto sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), ranks_->size());
  auto all = at::empty(sizes, tensor.options());
  ranks_->all_gather(all, tensor.contiguous());
  return all;
}

}  // namespace accel
