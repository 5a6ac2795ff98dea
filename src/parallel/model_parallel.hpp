#pragma once

#include <accel/detail/model_tensors.hpp>

#include <map>

#include "parallel/pipeline/stages.hpp"
#include "parallel/tensor/layers.hpp"
#include "state/job.hpp"
#include "weights/layout.hpp"
#include "weights/weight.hpp"

namespace accel::detail {

/// How one model is divided.
struct Division {
  /// By the weight's identity.
  std::unordered_map<void*, std::shared_ptr<const Placement>> placements;
  /// All ranks'. Empty without a pipeline.
  std::vector<PipelineStage> stages;
  /// By the pipeline rank whose values count.
  std::map<int, std::vector<at::Tensor>> buffers;
};

/// The mesh's pipeline and tensor axes. It leaves each rank its slices of a model's weights, which
/// are ordinary weights to the data-parallel engine, and keeps together what several ranks hold.
///
/// Such copies of a weight get the mean of their gradients. As between replicas, taking it twice
/// changes nothing.
class ModelParallel {
 public:
  ModelParallel(const Job& job, const Settings& settings);

  /// Collective. Gives all ranks rank 0's values, one weight at a time, and keeps only this rank's
  /// slices. A model is divided for as long as someone holds the result.
  std::shared_ptr<Division> divide(const ModelTensors& model);
  /// Collective. Puts tensors on the device, with the values of the first rank `among` these.
  void adopt(const std::vector<at::Tensor>& tensors, Communicator& among) const;

  /// Null for a tensor of no model.
  [[nodiscard]] std::shared_ptr<const Placement> placement_of(const at::Tensor& weight) const;
  /// Whether this rank counts the weight's values in a sum over `ranks()`.
  [[nodiscard]] bool counts(const at::Tensor& weight) const;
  /// The number of pipeline ranks that hold it.
  [[nodiscard]] int64_t ties_of(const at::Tensor& weight) const;

  /// Collective. Gives a tied weight zeros where it has no gradient but another stage has one.
  void fill_tied_gradients(const std::vector<Parameter*>& parameters);
  /// Collective.
  void average_copies(const std::vector<Parameter*>& parameters);
  /// Collective. Gives all stages each buffer as the stage that updates it has it.
  void spread_buffers() const;

  /// The ranks that share one batch, in the order of pipeline rank, then tensor rank.
  [[nodiscard]] Communicator& ranks() const { return *job_.model_ranks; }
  [[nodiscard]] Communicator& pipeline_ranks() const { return *job_.pipeline_ranks; }

 private:
  void place(const std::string& name, const at::Tensor& weight, const Placement& placement);
  [[nodiscard]] std::vector<int> holders_of(const at::Tensor& weight) const;
  /// The parameters among these that exactly those pipeline ranks hold, in an order that they
  /// share.
  [[nodiscard]] std::vector<Parameter*> tied_on(const std::vector<int>& holders,
                                                std::vector<Parameter*> parameters) const;

  Job job_;
  ModelParallelSettings settings_;
  bool shares_buffers_;
  std::vector<int> all_stages_;
  /// By their pipeline ranks. Null where this rank is not among them.
  std::map<std::vector<int>, std::shared_ptr<Communicator>> ties_;
  std::vector<std::weak_ptr<Division>> divisions_;
};

}  // namespace accel::detail
