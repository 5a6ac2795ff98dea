#pragma once

#include <memory>
#include <string>
#include <vector>

#include "torch_internals/gradient_hook.hpp"
#include "torch_internals/low_precision.hpp"
#include "weights/layout.hpp"

namespace accel::detail {

class ShardedWeight;

/// One of the program's parameters. Only the `WeightStore` changes where its values are.
class Weight : public std::enable_shared_from_this<Weight> {
 public:
  /// How it came to be registered. All of this is equal on all ranks.
  struct Origin {
    std::string name;
    /// Equal for the weights that one call registered.
    int64_t call = 0;
    /// The serial number of the model that registered it, or 0 if an optimizer did.
    int64_t model = 0;
  };

  /// What another part of accel keeps for each weight. It is destroyed with the weight.
  struct Attachment {
    Attachment() = default;
    Attachment(const Attachment&) = delete;
    Attachment& operator=(const Attachment&) = delete;
    virtual ~Attachment() = default;
    virtual void on_gradient_dropped() {}
  };

  Weight(Origin origin, const at::Tensor& tensor, const Mesh& mesh)
      : origin_(std::move(origin)), tensor_(tensor), layout_(tensor, mesh) {}

  [[nodiscard]] const Origin& origin() const { return origin_; }
  [[nodiscard]] const std::string& name() const { return origin_.name; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// The tensor that the program's module holds.
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  /// The tensor that gets the averaged gradient and the update: `tensor()`, or this rank's shard.
  [[nodiscard]] const at::Tensor& local() const;
  /// Null unless the weight is sharded.
  [[nodiscard]] ShardedWeight* sharded() const { return sharded_.get(); }
  /// Whether `tensor()` has all the exact values in memory of its own at present.
  [[nodiscard]] bool is_whole() const;
  /// Whether `tensor()` is a whole copy for now, as in `summon_full_params`.
  [[nodiscard]] bool is_summoned() const { return is_summoned_; }

  /// Whether `quantize_frozen` stores it in few bits.
  [[nodiscard]] bool is_quantized() const { return is_quantized_; }
  /// Whether this run has changed it, so that it is no part of a frozen base. Ranks may disagree.
  [[nodiscard]] bool is_trained() const;
  void mark_as_trained() { is_trained_ = true; }
  /// From the first call on, a write by the program counts as training too.
  void note_backward() {
    if (!first_edition_) first_edition_ = edition();
  }
  /// Changes with each write or `set_data`.
  [[nodiscard]] uint64_t edition() const;

  /// Whether backward or the program has added to the gradient since it was last averaged.
  [[nodiscard]] bool has_new_gradient() const { return has_new_gradient_; }
  void set_has_new_gradient(bool has_new) { has_new_gradient_ = has_new; }
  /// Whether it is a sparse embedding's table, or some rank's gradient for it has been sparse.
  [[nodiscard]] bool is_sparse_table() const { return is_sparse_table_; }
  void mark_as_sparse_table() { is_sparse_table_ = true; }

  /// These cover a sharded weight's shard, and its gradient that has yet to be reduce-scattered.
  void scale_gradient(double factor) const;
  void drop_gradient();

  /// The weight's attachment of this type, which is constructed from the weight at first use.
  template <std::derived_from<Attachment> Kind>
  Kind& attachment() {
    static const size_t index = count_attachment_kind();
    if (index >= attachments_.size()) attachments_.resize(index + 1);
    if (!attachments_[index]) attachments_[index] = std::make_unique<Kind>(*this);
    return static_cast<Kind&>(*attachments_[index]);
  }

 private:
  friend class WeightStore;
  static size_t count_attachment_kind();

  Origin origin_;
  at::Tensor tensor_;
  Layout layout_;
  std::unique_ptr<GradientHook> hook_;
  // At most one of these two is set.
  std::unique_ptr<LowPrecisionForm> low_precision_;
  std::shared_ptr<ShardedWeight> sharded_;
  bool is_summoned_ = false;
  bool is_quantized_ = false;
  bool is_trained_ = false;
  std::optional<uint64_t> first_edition_;
  bool has_new_gradient_ = false;
  bool is_sparse_table_ = false;
  std::vector<std::unique_ptr<Attachment>> attachments_;
};

using WeightList = std::vector<Weight*>;

}  // namespace accel::detail
