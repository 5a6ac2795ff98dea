// What one rank's step costs in a large job. It runs accel's own planning and training code on
// Llama 7B's shapes, on the meta device, with a communicator that only counts.
#include <accel/accelerator.hpp>

#include <torch/library.h>

#include "config/settings.hpp"
#include "scale/blocks.hpp"
#include "support/checks.hpp"
#include "training/managed_optimizer.hpp"

namespace accel::tests {
namespace {

struct StepCost {
  int64_t agreements = 0;
  int64_t bulk_collectives = 0;
  int64_t bulk_bytes = 0;
};

// Rank 0 of a job whose other ranks all say what it says.
class Echo final : public detail::Communicator {
 public:
  Echo(detail::Membership members, StepCost& cost)
      : Communicator(std::move(members)), cost_(cost) {}

  [[nodiscard]] std::string transport() const override { return "echo"; }
  [[nodiscard]] bool spans_hosts() const override { return true; }
  void barrier() override { ++cost_.agreements; }
  void all_reduce(const at::Tensor& tensor, detail::ReduceOp /*op*/) override { count(tensor); }
  void average_rows(const at::Tensor& /*own*/, const at::Tensor& rows) override { count(rows); }
  void broadcast(const at::Tensor& tensor, int /*root*/) override { count(tensor); }
  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    count(whole);
    if (whole.is_cpu()) whole.view({size(), -1}).copy_(part.view(-1));
  }
  void all_to_all(const at::Tensor& received, const at::Tensor& /*sent*/) override {
    count(received);
  }
  void send(const at::Tensor& tensor, int /*destination*/) override { count(tensor); }
  void receive(const at::Tensor& tensor, int /*source*/) override { count(tensor); }
  std::shared_ptr<Communicator> split(int /*color*/) override {
    return std::make_shared<Echo>(membership(), cost_);
  }

 private:
  // Whatever travels in host memory blocks the host.
  void count(const at::Tensor& tensor) {
    ++(tensor.is_cpu() ? cost_.agreements : cost_.bulk_collectives);
    if (!tensor.is_cpu()) cost_.bulk_bytes += static_cast<int64_t>(tensor.nbytes());
  }

  StepCost& cost_;
};

// The meta device has no fused kernels.
struct PlainDescent final : torch::optim::Optimizer, ElementWiseOptimizer {
  explicit PlainDescent(const std::vector<at::Tensor>& weights)
      : Optimizer({torch::optim::OptimizerParamGroup(weights)},
                  std::make_unique<torch::optim::SGDOptions>(0.1)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const at::NoGradGuard no_gradients;
    for (const at::Tensor& weight : param_groups()[0].params()) weight.sub_(weight.grad(), 0.1);
    return {};
  }
};

detail::Job job_of(int ranks, StepCost& cost) {
  const auto watch = std::make_shared<detail::Watch>(std::chrono::minutes(1));
  detail::Job job;
  job.state.num_processes = ranks;
  job.state.mesh = detail::make_mesh({1, 1, ranks, 1, 1}, 0, ranks);
  job.state.device = job.shard_device = c10::Device(c10::kMeta);
  job.world = std::make_shared<Echo>(detail::Membership::of_job(0, ranks, watch), cost);
  detail::Groups& groups = job.groups;
  groups.batch = groups.gradient = groups.statistics = job.world;
  groups.shard = job.world->split(0);
  groups.replicate = groups.pipeline = groups.context = groups.tensor = groups.model =
      detail::make_single_communicator();
  return job;
}

// Of the fifth step. The first three show the order, and the fourth also compares replicas.
StepCost cost_of_llama(int ranks, int64_t layers) {
  StepCost cost;
  const auto settings =
      detail::resolve_settings({.sharding_strategy = ShardingStrategy::FULL_SHARD,
                                .backward_prefetch = BackwardPrefetch::BACKWARD_PRE,
                                .forward_prefetch = true},
                               {});
  detail::Parallelism parallel(job_of(ranks, cost), settings);
  const auto step = std::make_shared<detail::TrainingStep>(parallel, settings);
  auto net = make_llama({.vocabulary = 32000,
                         .width = 4096,
                         .hidden = 11008,
                         .layers = layers,
                         .device = c10::kMeta});
  const auto model = parallel.models.prepare(detail::tensors_of(*net));
  detail::note_optimizer_class(typeid(PlainDescent), /*has_unsaved_members=*/false);
  PlainDescent descent(net->parameters());
  detail::ManagedOptimizer optimizer(descent, parallel, step);
  const auto tokens = at::empty({4096, 32000}, at::device(c10::kMeta));
  for (int update = 0; update < 5; ++update) {
    cost = {};
    step->backward(net->forward(tokens).sum(), /*weight=*/4096, /*retain_graph=*/false, {});
    optimizer.step();
    optimizer.zero_grad(/*set_to_none=*/true);
  }
  return cost;
}

TEST(Llama7b, CostsTheSameAtAnyNumberOfRanks) {
  // So that set_data() takes a stand-in on the meta device, as it does on CUDA.
  std::list<torch::Library> libraries;
  for (const auto key : {c10::DispatchKey::Meta, c10::DispatchKey::AutogradMeta}) {
    libraries.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__)
        .impl("_has_compatible_shallow_copy_type",
              [](const at::Tensor&, const at::Tensor&) { return true; });
  }
  constexpr double model_bytes = 4 * 6.738e9;
  for (const int ranks : {8, 64, 1024}) {
    const StepCost cost = cost_of_llama(ranks, 32);
    const StepCost shallow = cost_of_llama(ranks, 16);
    fmt::print("{} ranks: {} agreements, {} bulk collectives, {:.1f} GB\n", ranks, cost.agreements,
               cost.bulk_collectives, static_cast<double>(cost.bulk_bytes) / 1e9);
    EXPECT_EQ(cost.agreements, 4);
    EXPECT_EQ(shallow.agreements, 4);
    EXPECT_EQ(cost.bulk_collectives - shallow.bulk_collectives, 3 * 16);
    EXPECT_LE(cost.bulk_collectives, 3 * (32 + 2)) << "with the embedding and the head";
    EXPECT_NEAR(static_cast<double>(cost.bulk_bytes) / model_bytes, 3, 0.1);
  }
}

}  // namespace
}  // namespace accel::tests
