#pragma once

#include <list>

#include "parallel/traced_model.hpp"
#include "trace/recorder.hpp"

namespace accel::detail {

/// One call of a traced model. While it records, the model's code sees whole weights and layers.
class TracedCall final : TraceClient {
 public:
  enum class Use : std::uint8_t { Whole, Stages };

  TracedCall(std::shared_ptr<TracedModel> model, Use use);
  TracedCall(const TracedCall&) = delete;
  TracedCall& operator=(const TracedCall&) = delete;
  ~TracedCall() override;

  /// Gives the placeholders their values.
  void finish();
  /// See `TracedModel::cut_into_stages`.
  std::vector<PipelineStage> stages_for(const at::Tensor& result);

 private:
  Values run(Trace& trace) override;
  [[nodiscard]] bool goes_on() const override { return !model_->has_given_up(); }
  bool takes_region() override { return model_->takes_region(); }

  void show_whole();
  void show_slices();

  std::shared_ptr<TracedModel> model_;
  Use use_;
  StateNames state_;
  std::list<Disguise> disguises_;
  std::vector<at::Tensor> frozen_;
  std::vector<std::pair<std::shared_ptr<const TensorGroup>*, std::shared_ptr<const TensorGroup>>>
      groups_;
  Recorder recorder_;
};

}  // namespace accel::detail
