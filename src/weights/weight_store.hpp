#pragma once

#include <accel/options.hpp>

#include <c10/util/ScopeExit.h>

#include <map>
#include <span>
#include <unordered_map>

#include "state/job.hpp"
#include "weights/sharding/sharding.hpp"
#include "weights/weight.hpp"

namespace accel::detail {

/// Owns the layout and the values of every prepared weight. A weight is registered for as long as a
/// prepared model or optimizer holds it.
class WeightStore {
 public:
  /// Collective. Without `sharding`, no weight can be sharded.
  WeightStore(Job job, const std::optional<Sharding::Settings>& sharding);
  WeightStore(const WeightStore&) = delete;
  WeightStore& operator=(const WeightStore&) = delete;
  /// Lets go of the program's tensors, so that a handle that lives on cannot touch them later.
  ~WeightStore();

  [[nodiscard]] const Job& job() const { return job_; }
  /// Null unless the job shards or offloads weights.
  [[nodiscard]] Sharding* sharding() const { return sharding_.get(); }
  /// Whether the job can leave a rank only part of a weight.
  [[nodiscard]] bool may_split() const { return sharding_ || job_.groups.model->size() > 1; }

  /// Null for a tensor that is not registered.
  [[nodiscard]] Weight* find(const at::Tensor& tensor) const;
  /// The weights on this pipeline stage, in the order of registration.
  [[nodiscard]] WeightList all();
  /// Those of `all()` that are among `tensors`.
  [[nodiscard]] WeightList find_all(std::span<const at::Tensor> tensors);
  /// The layout of any tensor as it is at present, so a summoned weight counts as whole.
  [[nodiscard]] Layout layout_of(const at::Tensor& tensor) const;
  /// This rank's elements of any tensor in full precision: the tensor, its shard, or none. For a
  /// quantised weight it is a copy.
  [[nodiscard]] at::Tensor local_values(const at::Tensor& tensor) const;
  /// The groups of pipeline ranks that share tied weights, by `Layout::stages`. A group that this
  /// rank is not in is null.
  [[nodiscard]] const auto& tied_stages() const { return tied_stages_; }

  /// The calls of `add` so far.
  [[nodiscard]] int64_t count_added() const { return added_; }

  /// Registers a tensor as whole. If it is registered already, it only gets the new origin.
  std::shared_ptr<Weight> add(Weight::Origin origin, const at::Tensor& tensor);
  /// Collective. Frees all but this rank's slice of a weight, whose values all ranks have.
  void keep_slice(Weight& weight, Layout layout);
  /// Collective. Frees all but this rank's shard of each weight, which gets rank 0's values.
  void keep_shards(std::span<const Sharding::UnitPlan> units, const ModelTensors& model);
  /// Stores a frozen matrix in few bits. Its values must be equal on all ranks.
  static void quantize(Weight& weight, Quantization kind, bool is_transposed);
  /// Has a forward use an unsharded weight in `dtype`. The tensor stays the float32 master.
  static void use_low_precision(Weight& weight, at::ScalarType dtype,
                                LowPrecisionForm::Readers readers);

  /// Collective, after a `require_same`. The whole of a weight, gradient or optimizer state, of
  /// which this rank has the `local` elements, in new memory.
  [[nodiscard]] at::Tensor gather(const Layout& layout, const at::Tensor& local) const;
  /// Collective under sharding. Makes the program's tensors follow shards that have been written
  /// to.
  /// It makes no agreement of its own if the ranks `have_compared` `fingerprint_copies(updated)`.
  void publish(std::span<Weight* const> updated, std::string_view call,
               bool have_compared = false) const;
  /// Tells which of the weights `publish` would gather.
  static int64_t fingerprint_copies(std::span<Weight* const> updated);

  static void set_summoned(Weight& weight, bool is_summoned) { weight.is_summoned_ = is_summoned; }
  /// Throws inside `summon_full_params`.
  void require_none_summoned(std::string_view call);

  /// Calls `listener` each time that backward has added to a gradient. The newest listener is
  /// first.
  void on_gradient(std::function<void(Weight&)> listener);
  /// While the result lives, `user` is called in place of the listeners.
  [[nodiscard]] auto divert_gradients(std::function<void(Weight&)> user) {
    diversion_ = std::move(user);
    return c10::make_scope_exit([this] { diversion_ = nullptr; });
  }
  /// A sharded weight's `grad()` is a placeholder for the program to use. This scope removes the
  /// placeholders, and must be open wherever accel reads or makes gradients.
  [[nodiscard]] auto hide_placeholders() const {
    if (sharding_) sharding_->hide_placeholders();
    return c10::make_scope_exit([this] {
      if (sharding_) sharding_->show_placeholders();
    });
  }

 private:
  Job job_;
  std::unique_ptr<Sharding> sharding_;
  std::vector<std::weak_ptr<Weight>> weights_;
  std::unordered_map<void*, std::weak_ptr<Weight>> by_identity_;
  std::map<std::vector<int>, std::shared_ptr<Communicator>> tied_stages_;
  std::vector<std::function<void(Weight&)>> listeners_;
  std::function<void(Weight&)> diversion_;
  int64_t added_ = 0;
};

}  // namespace accel::detail
