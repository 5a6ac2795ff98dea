// LibTorch's tensors on their way into files.
#pragma once

#include <ATen/core/Tensor.h>

#include "checkpoint/copy_memory.hpp"
#include "checkpoint/storage/manifest.hpp"
#include "comm/communicator.hpp"
#include "formats/safetensors.hpp"
#include "weights/layout.hpp"
#include "weights/sharding/shard_layout.hpp"

namespace accel::detail {

/// Throws if no format has it.
const ElementType& element_type(at::ScalarType dtype);
/// Throws `Malformed` if LibTorch lacks it.
at::ScalarType scalar_type(const ElementType& type);

/// Whom tensors are gathered from, and where to.
struct Gathering {
  /// May be null if nothing is sharded.
  std::shared_ptr<Communicator> shard_ranks;
  std::shared_ptr<Communicator> model_ranks;
  at::Tensor buffer{};
};

/// A dense tensor, or this rank's part of one.
class HeldTensor final : public TensorBytes {
 public:
  HeldTensor(at::Tensor part_values, Shape sizes, Shape order);

  /// Collective along the axes that divide it.
  void stream(const Sink& sink) const override;

  /// A vector.
  at::Tensor values;
  Shape strides;
  /// Of `values`, in the memory of this rank's slice. Set if it is sharded.
  std::optional<int64_t> shard_begin;
  /// Null unless its model is divided along the pipeline or tensor axis.
  std::shared_ptr<const Placement> placement;
  /// Null if it is neither.
  std::shared_ptr<Gathering> gathering;
  /// Whether it belongs to a model or an optimizer.
  bool is_trained = false;
};

/// The tensors of one save. They are the program's own memory until `copy_into` is called.
class Snapshot {
 public:
  explicit Snapshot(Gathering gathering = {});

  std::shared_ptr<const HeldTensor> hold(const at::Tensor& tensor);
  /// A shard, a slice or a shard of one. Either record may be null.
  std::shared_ptr<const HeldTensor> hold(const at::Tensor& part, const ShardLayout* layout,
                                         std::shared_ptr<const Placement> placement);

  /// The share of what this rank holds that falls to one of several ranks which all hold it.
  TensorPart share_of(const HeldTensor& tensor, int64_t holders, int64_t holder);

  /// Says whether the tensors that are held from now on belong to a model or an optimizer.
  void set_trained(bool is_trained) { is_trained_ = is_trained; }
  /// The worst among the values that this rank still has in use. It reads them all.
  [[nodiscard]] Flaw find_flaw() const;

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
  bool is_trained_ = false;
};

}  // namespace accel::detail
