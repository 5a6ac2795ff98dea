#pragma once

#include <torch/nn/modules/batchnorm.h>

namespace accel {

/// A replacement for `BatchNorm1d`, `2d` and `3d` that computes its statistics over the batches of
/// all ranks. It has their options, parameters and buffers. In training mode forward and backward
/// are collective, and the batches may differ in size. Without an `Accelerator` it is a plain
/// BatchNorm.
///
/// By default, LibTorch's BatchNorm layers in a prepared model are synchronised too. Unlike them,
/// this layer accepts a single sample on a rank, and ignores the option `sync_batch_norm`.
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
