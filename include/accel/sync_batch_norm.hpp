#pragma once

#include <torch/nn/modules/batchnorm.h>

namespace accel {

/// `BatchNorm1d`, `2d` or `3d`, with the same options and tensors, that takes its statistics over
/// the batches of all ranks. In training mode forward and backward are collective; the batches may
/// differ in size. Without an `Accelerator` it is a plain BatchNorm.
///
/// LibTorch's own layers in a prepared model do the same by default. This one also accepts a single
/// sample on a rank, and is not switched off by the option `sync_batch_norm`.
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl> {
 public:
  using BatchNormImplBase::BatchNormImplBase;

  // NOLINTNEXTLINE(*-shadowing-base-method): LibTorch's forward is not virtual.
  at::Tensor forward(const at::Tensor& input);
  void pretty_print(std::ostream& stream) const override;

 protected:
  void _check_input_dim(const at::Tensor& input) override;
};
TORCH_MODULE(SyncBatchNorm);

}  // namespace accel
