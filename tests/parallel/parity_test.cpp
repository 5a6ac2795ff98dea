// Models of many kinds, under every way of reducing, against plain LibTorch in one process.
#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;

struct Way {
  const char* name;
  Options options;
};
void PrintTo(const Way& way, std::ostream* stream) { *stream << way.name; }

constexpr double tiny_buckets = 1e-4;

class Parity : public RankTest, public ::testing::WithParamInterface<Way> {
 protected:
  Parity() { restart(GetParam().options); }
};

// Three layers, of which `uses` picks those that follow the first.
Recipe branching(const std::function<std::string(Place)>& uses) {
  return {.make_problem = [uses] {
    const ModuleList layers(Linear(6, 3), Linear(3, 3), Linear(3, 3));
    layers.ptr()->to(at::kDouble);
    return Problem{layers.ptr(), [layers, uses](const Batch& batch, Place place) {
                     auto hidden = batch.data;
                     for (const char layer : fmt::format("0{}", uses(place))) {
                       hidden = layers->ptr(layer - '0')->as<Linear>()->forward(hidden).tanh();
                     }
                     return at::mse_loss(hidden, batch.target);
                   }};
  }};
}

Problem convolutions() {
  Sequential net(Conv2d(Conv2dOptions(1, 4, 3).padding(1)), GroupNorm(2, 4), Tanh(),
                 Conv2d(Conv2dOptions(4, 3, {2, 3})), Flatten());
  net->to(at::kDouble);
  for (const auto& weight : net->parameters()) {
    if (weight.dim() == 4) weight.set_data(weight.contiguous(at::MemoryFormat::ChannelsLast));
  }
  return {net.ptr(), [net](const Batch& batch, Place) {
            return loss_of(net, {batch.data.view({-1, 1, 2, 3}), batch.target});
          }};
}

TEST_P(Parity, HoldsForAnMlp) { EXPECT_TRUE(trains_like_one_process({})); }

TEST_P(Parity, HoldsInFloat32) {
  EXPECT_TRUE(trains_like_one_process({.tolerance = 2e-5, .dtype = at::kFloat}));
}

TEST_P(Parity, HoldsForConvolutionsWithChannelsLastWeights) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = convolutions}));
}

TEST_P(Parity, HoldsWhenALayerRunsTwiceAndAnotherNever) {
  EXPECT_TRUE(trains_like_one_process(branching([](Place) { return "11"; })));
}

TEST_P(Parity, HoldsWhenALayerRunsOnOneRankOrInTheFirstMicroBatchOnly) {
  EXPECT_TRUE(trains_like_one_process(branching([&](Place place) {
    return std::string(place.rank == ranks - 1 ? "1" : "") + (place.micro_batch == 0 ? "2" : "");
  })));
}

TEST_P(Parity, HoldsWhenRanksTakeOtherBranchesInEveryUpdate) {
  Recipe recipe = branching([](Place place) {
    constexpr std::array paths{"12", "12", "12", "", "21", "2", "121"};
    return paths.at(place.update < 3 ? 0 : (place.update * (place.rank + 1)) % paths.size());
  });
  recipe.updates = 12;
  EXPECT_TRUE(trains_like_one_process(recipe));
}

TEST_P(Parity, HoldsForTiedWeights) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] {
    const Linear shared(3, 3);
    Sequential net(Linear(6, 3), shared, Tanh(), shared);
    net->to(at::kDouble);
    return Problem{net.ptr(), [net](const Batch& batch, Place) { return loss_of(net, batch); }};
  }}));
}

TEST_P(Parity, HoldsForAWeightThatIsFrozenAndLaterThawed) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] {
    const Problem mlp = mlp_problem();
    const auto weight = mlp.module->parameters()[0].requires_grad_(false);
    return Problem{mlp.module, [mlp, weight](const Batch& batch, Place place) {
                     weight.requires_grad_(place.update >= 3);
                     return mlp.loss(batch, place);
                   }};
  }}));
}

TEST_P(Parity, HoldsWithAGradientPenalty) {
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] {
    const Problem mlp = mlp_problem();
    return Problem{mlp.module, [mlp](const Batch& batch, Place place) {
                     const auto loss = mlp.loss(batch, place);
                     const auto slopes = torch::autograd::grad({loss}, mlp.module->parameters(), {},
                                                               true, /*create_graph=*/true);
                     return loss + slopes[0].square().sum();
                   }};
  }}));
}

TEST_P(Parity, HoldsForSparseGradients) {
  const auto plain_sgd = [](const Weights& weights) {
    return std::make_unique<torch::optim::SGD>(weights, 0.1);
  };
  const auto lookup = [] {
    const Embedding table(EmbeddingOptions(9, 3).sparse(true));
    table.ptr()->to(at::kDouble);
    return Problem{table.ptr(), [table](const Batch& batch, Place) {
                     return at::mse_loss(table.ptr()->forward(batch.data.argmax(1)), batch.target);
                   }};
  };
  EXPECT_TRUE(trains_like_one_process({.make_problem = lookup, .optimizers = {plain_sgd}}));
}

INSTANTIATE_TEST_SUITE_P(
    , Parity,
    ::testing::Values(Way{"Default", {}},
                      Way{"ManyBucketsAccumulating",
                          {.gradient_accumulation_steps = 3, .bucket_cap_mb = tiny_buckets}},
                      Way{"Mpi", {.gradient_accumulation_steps = 2, .transport = Transport::Mpi}},
                      Way{"Overlapped",
                          {.bucket_cap_mb = tiny_buckets, .overlap_communication = true}},
                      Way{"OverlappedMpiAccumulating",
                          {.gradient_accumulation_steps = 2,
                           .bucket_cap_mb = tiny_buckets,
                           .overlap_communication = true,
                           .transport = Transport::Mpi}}),
    [](const auto& way) { return way.param.name; });

}  // namespace
}  // namespace accel::tests
