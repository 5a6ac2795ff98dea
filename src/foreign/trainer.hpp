// A model with its loss, optimizer and schedule: the training loop that C programs cannot write.
#pragma once

#include <accel/accelerator.hpp>

#include <variant>

#include "foreign/arrays.hpp"
#include "foreign/trainer_config.hpp"

namespace accel::detail {

/// Collective. Runs `work`, which must not communicate, and throws on all ranks if it fails on any.
void require_on_all_ranks(std::string_view call, c10::function_ref<void()> work);

/// All its calls are collective, and described in <accel/accel.h>.
class Trainer {
 public:
  using Inputs = std::vector<at::Tensor>;

  Trainer(Accelerator& accelerator, const std::filesystem::path& model_file,
          std::string_view config);

  double train(const Inputs& inputs, const at::Tensor& target);
  double evaluate(const Inputs& inputs, const at::Tensor& target);
  at::Tensor predict(const Inputs& inputs);
  at::Tensor forward(const Inputs& inputs);
  /// The output of a `forward` that still waits for its gradient, or an undefined tensor.
  [[nodiscard]] const at::Tensor& open_output() const { return open_output_; }
  void backward(const at::Tensor& gradient);
  void drop_open_output() { open_output_.reset(); }

  void save_model(const std::filesystem::path& folder);
  void load_model(const std::filesystem::path& path);

  /// The batches trained on.
  int64_t steps = 0;

 private:
  struct Batch {
    Inputs data;
    at::Tensor target;
  };

  [[nodiscard]] bool is_pipelined() const;
  void set_training(bool trains);
  [[nodiscard]] Inputs for_model(Inputs inputs, bool copies = false) const;
  at::Tensor call_model(const Inputs& inputs);
  at::Tensor run_pipeline(const Batch& batch, const ConfiguredLoss& loss);
  at::Tensor predict_in_pipeline(const Inputs& inputs);
  [[nodiscard]] const ConfiguredLoss& loss() const;
  void require_optimizer() const;
  void step();

  Accelerator& accelerator_;
  TrainerConfig config_;
  at::ScalarType dtype_ = at::kFloat;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::unique_ptr<torch::optim::LRScheduler> schedule_;
  using Model = std::variant<PreparedModel<ExportedModel>, PreparedModel<torch::jit::Module>>;
  std::unique_ptr<Model> model_;
  std::optional<PreparedOptimizer> prepared_optimizer_;
  std::optional<PreparedScheduler> prepared_schedule_;
  std::optional<bool> is_training_;
  at::Tensor open_output_;
};

}  // namespace accel::detail
