// LibTorch's tensors on their way into files.
#pragma once

#include <ATen/core/Tensor.h>

#include "checkpoint/copy_memory.hpp"
#include "checkpoint/storage/manifest.hpp"
#include "comm/communicator.hpp"
#include "formats/safetensors.hpp"
#include "weights/layout.hpp"

namespace accel::detail {

/// Throws if no file format can store the dtype.
const ElementType& element_type(at::ScalarType dtype);
/// Throws `Malformed` if LibTorch lacks the type.
at::ScalarType scalar_type(const ElementType& type);

/// The ranks that tensors are gathered from, and the memory that they are gathered into.
struct Gathering {
  Groups groups;
  at::Tensor buffer{};
};

/// A dense tensor, or this rank's part of one.
class HeldTensor final : public TensorBytes {
 public:
  HeldTensor(at::Tensor local, Layout own_layout);

  /// Collective over the groups that its layout spans.
  void stream(const Sink& sink) const override;

  /// This rank's elements, as a vector in memory order.
  at::Tensor values;
  Layout layout;
  /// Null unless the tensor is sharded or model-parallel.
  std::shared_ptr<Gathering> gathering;
  /// Whether it belongs to a model or an optimizer.
  bool is_trained = false;
};

/// The tensors of one save. They are the program's own memory until `copy_into` is called.
class Snapshot {
 public:
  explicit Snapshot(Groups groups = {});

  std::shared_ptr<const HeldTensor> hold(const at::Tensor& tensor);
  /// This rank's elements of a weight or of its optimizer state. `name` is the weight's.
  std::shared_ptr<const HeldTensor> hold(const at::Tensor& local, const Layout& layout,
                                         std::string_view name);
  /// The part of its elements that this rank writes, as number `holder` of the `holders` that have
  /// them.
  TensorPart share_of(const HeldTensor& tensor, int64_t holders, int64_t holder);

  /// Says whether the tensors that are held from now on belong to a model or an optimizer.
  void set_trained(bool is_trained) { is_trained_ = is_trained; }
  /// The worst value, such as NaN, among this rank's tensors that are still in use. It reads them
  /// all.
  [[nodiscard]] Flaw find_flaw() const;

  /// Lists the sharded tensors, on which ranks that gather for each other must agree.
  [[nodiscard]] const std::string& signature() const { return signature_; }

  /// Allocates the buffer on a rank that writes gathered tensors, so that this cannot fail between
  /// collectives.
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
