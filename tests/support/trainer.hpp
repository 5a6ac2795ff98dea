// A small training run with every kind of state that a checkpoint holds.
#pragma once

#include "support/training.hpp"

namespace accel::tests {

using Path = std::filesystem::path;
using Named = std::map<std::string, at::Tensor>;

/// It has dropout, buffers, a tied weight, one in another memory order, and one with fewer elements
/// than there are ranks.
struct ZooImpl : torch::nn::Module {
  ZooImpl();
  at::Tensor forward(const at::Tensor& rows);

  torch::nn::Conv2d conv{torch::nn::Conv2dOptions(2, 3, 2)};
  torch::nn::BatchNorm1d norm{6};
  torch::nn::Linear mix{6, 6};
  at::Tensor tied;
  at::Tensor gain;
};
TORCH_MODULE(Zoo);

struct TrainerOptions {
  uint64_t seed = 0;
  MakeOptimizer make_optimizer = make_adamw;
  DataLoaderOptions loader{.batch_size = 2, .shuffle = true};
};

/// Uses the live Accelerator, which must not save or load after this is gone.
class Trainer {
 public:
  explicit Trainer(const TrainerOptions& options = {});

  /// Goes on until `updates` is `last`. Calls `after_update` inside the loop.
  void train(int64_t last, const std::function<void()>& after_update = nullptr);
  /// Collective. The weights and buffers, the optimizer's state and rate, and the counters.
  Named state();

  Zoo net;
  std::unique_ptr<torch::optim::Optimizer> plain_optimizer;
  CosineDecayLR cosine;
  PreparedModel<Zoo> model;
  PreparedOptimizer optimizer;
  PreparedScheduler scheduler;
  DataLoader<at::Tensor> loader;
  int64_t updates = 0;
  /// Differs between ranks.
  double own_losses = 0;
};

/// Same names, dtypes and bits.
AssertionResult identical(const Named& actual, const Named& expected);

/// A suite with a folder that all ranks share.
class CheckpointTest : public RankTest {
 protected:
  CheckpointTest();
  void TearDown() override;
  /// With the folder as `project_dir`.
  void restart_with(Options options = {});
  /// Collective.
  void on_first_rank(const std::function<void()>& work);

  Path folder;

 private:
  detail::TemporaryFolder own_folder_;
};

/// Each strategy with one of the layouts in turn, or in a slow run with all.
std::vector<std::pair<ShardingStrategy, StateDictType>> strategies_and_layouts(
    const std::vector<ShardingStrategy>& strategies, const std::vector<StateDictType>& layouts);

void flip_byte(const Path& file, int64_t offset);
/// The names in a folder, sorted and with spaces between them.
std::string listing(const Path& folder);

}  // namespace accel::tests
