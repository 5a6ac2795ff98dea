#include <accel/detail/forward.hpp>

#include <torch/csrc/jit/api/module.h>

#include "support/checks.hpp"
#include "torch_internals/archives.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/module_tensors.hpp"
#include "torch_internals/private_members.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using namespace detail;

TEST(Opener, ReadsAndSetsASchedulersStepCount) {
  torch::optim::SGD sgd({at::ones({1})}, 1.0);
  torch::optim::StepLR scheduler(sgd, /*step_size=*/10, /*gamma=*/0.5);
  scheduler.step();
  EXPECT_EQ(step_count(scheduler), 1U);
  EXPECT_EQ(current_rates(scheduler), std::vector{1.0});
  step_count(scheduler) = 10;
  scheduler.step();
  EXPECT_EQ(current_rates(scheduler), std::vector{0.5});
}

TEST(Opener, ReadsAndSetsAPlateauSchedulersState) {
  using Plateau = torch::optim::ReduceLROnPlateauScheduler;
  torch::optim::SGD sgd({at::ones({1})}, 1.0);
  Plateau scheduler(sgd, Plateau::min, /*factor=*/0.5, /*patience=*/5, /*threshold=*/1e-4,
                    Plateau::rel, /*cooldown=*/7);
  const PlateauState state = state_of(scheduler);
  for (const float loss : {3.0F, 4.0F, 4.0F}) scheduler.step(loss);
  EXPECT_EQ(*state.best, 3);
  EXPECT_EQ(*state.num_bad_epochs, 2);
  EXPECT_EQ(*state.last_epoch, 3);
  *state.num_bad_epochs = 5;
  scheduler.step(4);
  EXPECT_EQ(*state.cooldown_counter, 7);
  EXPECT_EQ(sgd.param_groups()[0].options().get_lr(), 0.5);
}

TEST(Opener, TurnsNestedArchivesIntoDictsAndBack) {
  torch::serialize::OutputArchive written;
  torch::serialize::OutputArchive inner(written.compilation_unit());
  const auto values = at::arange(3);
  inner.write("values", values, /*is_buffer=*/true);
  written.write("inner", inner);
  written.write("count", c10::IValue(7));
  const auto dict = archive_as_dict(written);
  EXPECT_TRUE(dict.at("inner/").toGenericDict().at("values").toTensor().is_same(values));

  const auto archive = dict_as_archive(dict);
  c10::IValue count;
  archive->read("count", count);
  EXPECT_EQ(count.toInt(), 7);
  torch::serialize::InputArchive nested;
  archive->read("inner", nested);
  at::Tensor read;
  nested.read("values", read, /*is_buffer=*/true);
  EXPECT_TRUE(close(read, values));
}

TEST(Opener, ListsTheParametersAndBuffersOfAModuleAndItsChildren) {
  const torch::nn::BatchNorm1d norm(2);
  const torch::nn::Sequential model(torch::nn::ReLU(), norm);
  EXPECT_EQ(tensor_identities(*model),
            (std::vector{identity(norm->weight), identity(norm->bias), identity(norm->running_mean),
                         identity(norm->running_var), identity(norm->num_batches_tracked)}));
}

TEST(Opener, MakesTorchScriptRunAsWrittenAfterItWasOptimised) {
  struct SineCounter final : Interceptor {
    void handle(Operation& operation) override {
      if (operation.name() == "aten::sin") ++sines;
      operation.proceed();
    }
    int sines = 0;
  };
  torch::jit::Module module("twice");
  module.define("def forward(self, x):\n  return torch.dot(torch.sin(x), torch.sin(x))\n");
  const auto count_sines = [&] {
    SineCounter counter;  // NOLINT(*-const-correctness): the dispatcher changes it.
    module.forward({at::ones({1})});
    return counter.sines;
  };
  for (int run = 0; run < 3; ++run) module.forward({at::ones({1})});
  ASSERT_EQ(count_sines(), 1);
  run_as_written(module);
  for (int run = 0; run < 3; ++run) EXPECT_EQ(count_sines(), 2);
}

}  // namespace
}  // namespace accel::tests
