// LibTorch's tensors on their way into files.
#pragma once

#include <ATen/core/Tensor.h>

#include "checkpoint/copy_memory.hpp"
#include "checkpoint/formats/safetensors.hpp"
#include "comm/communicator.hpp"
#include "parallel/sharding/layout.hpp"

namespace accel::detail {

/// Throws if no format has it.
const ElementType& element_type(at::ScalarType dtype);
/// Throws `Malformed` if LibTorch lacks it.
at::ScalarType scalar_type(const ElementType& type);

/// Whom sharded tensors are gathered from, and where to.
struct Gathering {
  std::shared_ptr<Communicator> ranks;
  at::Tensor buffer{};
};

/// A dense tensor, or this rank's part of one.
class HeldTensor final : public TensorBytes {
 public:
  HeldTensor(at::Tensor part_values, Shape sizes, Shape order, int64_t part_begin,
             std::shared_ptr<Gathering> gathering);

  /// Collective along the shard axis, if it is sharded.
  void stream(const Sink& sink) const override;
  [[nodiscard]] bool is_sharded() const { return gathering_ != nullptr; }

  /// A vector.
  at::Tensor values;
  Shape strides;
  /// Of `values` in the whole's memory.
  int64_t begin;

 private:
  std::shared_ptr<Gathering> gathering_;
};

/// The tensors of one save. They are the program's own memory until `copy_into` is called.
class Snapshot {
 public:
  /// `shard_ranks` may be null if nothing is sharded.
  explicit Snapshot(std::shared_ptr<Communicator> shard_ranks);

  std::shared_ptr<const HeldTensor> hold(const at::Tensor& tensor);
  /// With a null `layout`, as the above.
  std::shared_ptr<const HeldTensor> hold(const at::Tensor& shard, const ShardLayout* layout);

  /// The share of what this rank holds that falls to one of several ranks which all hold it.
  TensorPart share_of(const HeldTensor& tensor, int64_t holders, int64_t holder);

  /// Ranks that gather for each other must agree on it.
  [[nodiscard]] const std::string& signature() const { return signature_; }

  /// On a rank that will write gathered tensors. No allocation fails later, between collectives.
  void reserve_for_gathering();
  /// Copies the tensors that are still in use, so that all are in host memory.
  void copy_into(CopyMemory& copies);

 private:
  std::shared_ptr<const HeldTensor> keep(std::shared_ptr<HeldTensor> tensor);
  [[nodiscard]] std::vector<std::shared_ptr<HeldTensor>> in_use() const;

  std::shared_ptr<Gathering> gathering_;
  std::vector<std::weak_ptr<HeldTensor>> held_;
  std::string signature_;
};

}  // namespace accel::detail
