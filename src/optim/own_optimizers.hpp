// What the rest of accel needs of the optimizers in <accel/optimizers.hpp>.
#pragma once

#include <accel/optimizers.hpp>

#include "optim/optimizer_state.hpp"

namespace accel::detail {

/// One weight's state under any of them.
struct OwnState : torch::optim::OptimizerCloneableParamState<OwnState> {
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  [[nodiscard]] StateFields fields();

  int64_t step = 0;
  at::Tensor momentum_buffer, z, exp_avg_sq;
  at::Tensor exp_avg_sq_row, exp_avg_sq_col;
};

/// While alive, lets this thread's updates reach the whole of a weight of which a rank has a part.
class WeightParts {
 public:
  WeightParts(const WeightParts&) = delete;
  WeightParts& operator=(const WeightParts&) = delete;
  virtual ~WeightParts();

  /// `weight` is what the optimizer holds, and `own` has its shape. Collective if that is a part.
  static at::Tensor whole(const at::Tensor& weight, const at::Tensor& own);
  /// The reverse.
  static at::Tensor own(const at::Tensor& weight, const at::Tensor& whole);

 protected:
  WeightParts();
  [[nodiscard]] virtual at::Tensor gather(const at::Tensor& weight,
                                          const at::Tensor& own) const = 0;
  [[nodiscard]] virtual at::Tensor take(const at::Tensor& weight,
                                        const at::Tensor& whole) const = 0;

 private:
  const WeightParts* outer_;
};

/// Whether it is exactly one of these classes.
bool is_own_optimizer(const torch::optim::Optimizer& optimizer);
bool is_schedule_free(const torch::optim::OptimizerOptions& options);
bool is_lomo(const torch::optim::Optimizer& optimizer);
/// Updates one weight of a `Lomo` or an `AdaLomo` from its gradient.
void update_by_lomo(torch::optim::Optimizer& optimizer, torch::optim::OptimizerOptions& options,
                    const at::Tensor& weight);

/// As `fields_of` and `needed_fields`. Empty for another optimizer's options.
OptionFields own_fields(torch::optim::OptimizerOptions& options);
std::vector<const char*> own_needed_fields(const torch::optim::OptimizerOptions& options);

}  // namespace accel::detail
