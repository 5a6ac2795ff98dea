// Sparse gradients against plain LibTorch in one process.
#include <torch/script.h>

#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;
using enum ShardingStrategy;
using torch::optim::SGDOptions;

constexpr int64_t lookup_rows = 23;

at::Tensor lookups_in(const Batch& batch) {
  return (batch.data.abs() * 997).to(at::kLong) % lookup_rows;
}

Embedding make_sparse_table(int64_t rows = lookup_rows) {
  Embedding table(EmbeddingOptions(rows, 3).sparse(true));
  table->to(at::kDouble);
  return table;
}

// The bags are used only where `uses_bags` holds.
Problem two_tables(const std::function<bool(Place)>& uses_bags) {
  const Embedding table = make_sparse_table();
  const EmbeddingBag bags(EmbeddingBagOptions(lookup_rows, 3).sparse(true));
  bags.ptr()->to(at::kDouble);
  return {ModuleList(table, bags).ptr(), [=](const Batch& batch, Place place) {
            const auto tokens = lookups_in(batch);
            auto sum = table.ptr()->forward(tokens.select(1, 0));
            if (uses_bags(place)) sum = sum + bags.ptr()->forward(tokens.narrow(1, 1, 2));
            return at::mse_loss(sum.tanh(), batch.target);
          }};
}

// The table is also an output layer where `is_tied` holds.
Problem table_and_head(const std::function<bool(Place)>& is_tied = [](Place) { return false; }) {
  const Embedding table = make_sparse_table();
  const Linear head(3, 3);
  head.ptr()->to(at::kDouble);
  return {ModuleList(table, head).ptr(), [=](const Batch& batch, Place place) {
            const auto hidden = head.ptr()->forward(table.ptr()->forward(lookups_in(batch)));
            const auto loss = at::mse_loss(hidden.select(1, 0).tanh(), batch.target);
            return is_tied(place) ? loss + at::linear(hidden, table->weight).tanh().mean() : loss;
          }};
}

// Tensor parallelism refuses a model with nothing to divide.
ModuleList beside_a_divided_layer(const std::shared_ptr<Module>& table) {
  return ModuleList{table, ColumnParallelLinear(1, 12)};
}

MakeOptimizer lazy_adam() { return maker<SparseAdam>(SparseAdamOptions(0.05).eps(1e-4)); }
MakeOptimizer sgd_with(double momentum) {
  return maker<torch::optim::SGD>(SGDOptions(0.1).momentum(momentum));
}
MakeOptimizer sparse_adagrad() {
  return maker<torch::optim::Adagrad>(torch::optim::AdagradOptions(0.1).eps(1e-4));
}

void expect_sparse_table(const Weights& weights) {
  if (weights[0].grad().defined()) {
    EXPECT_TRUE(weights[0].grad().is_sparse());
  }
}

struct SparseWay {
  const char* name;
  Options options;
};
void PrintTo(const SparseWay& way, std::ostream* stream) { *stream << way.name; }

class SparseParity : public RankTest, public ::testing::WithParamInterface<SparseWay> {
 protected:
  SparseParity() { restart(GetParam().options); }
};

TEST_P(SparseParity, HoldsForTablesThatSomeRanksOrAllLeaveUnused) {
  const auto uses_bags = [&](Place place) {
    return place.update == 2 || (place.update % 2 == 1 && place.rank == ranks - 1);
  };
  EXPECT_TRUE(trains_like_one_process(
      {.make_problem = [&] { return two_tables(uses_bags); },
       .optimizers = {lazy_adam(), sgd_with(0), sgd_with(0.9), sparse_adagrad()},
       .before_step = expect_sparse_table,
       .has_loss_per_rank = true}));
}

TEST_P(SparseParity, HoldsBesideDenseWeightsAndWithClipping) {
  // LibTorch cannot clip a sparse gradient.
  const auto clip_by_hand = [](const Weights& weights) {
    double square = 0;
    for (const auto& weight : weights)
      square += weight.grad().to_dense().square().sum().item<double>();
    for (const auto& weight : weights) {
      const auto clipped = (weight.grad().to_dense() * (0.05 / (std::sqrt(square) + 1e-6)));
      weight.mutable_grad() = clipped.clamp(-0.005, 0.005);
    }
  };
  const auto clip = [&](const Weights& weights) {
    accelerator->clip_grad_norm_(weights, 0.05);
    accelerator->clip_grad_value_(weights, 0.005);
    expect_sparse_table(weights);
  };
  EXPECT_TRUE(trains_like_one_process({.make_problem = [] { return table_and_head(); },
                                       .optimizers = {sgd_with(0.9), sparse_adagrad()},
                                       .oracle_before_step = clip_by_hand,
                                       .before_step = clip}));
}

TEST_P(SparseParity, HoldsForATableWhoseGradientIsDenseOnAllRanksOnOneOrOnNone) {
  const auto is_tied = [](Place place) {
    return (place.update > 0 && place.update < 4) ||
           (place.update == 6 && place.rank == 0 && place.micro_batch == 0);
  };
  const auto make_dense = [](const Weights& weights) {
    weights[0].mutable_grad() = weights[0].grad().to_dense();
  };
  EXPECT_TRUE(trains_like_one_process({.make_problem = [&] { return table_and_head(is_tied); },
                                       .updates = 9,
                                       .optimizers = {sgd_with(0), sgd_with(0.9)},
                                       .oracle_before_step = make_dense,
                                       .has_loss_per_rank = true}));
}

TEST_P(SparseParity, HoldsForAPlainWeightThatIsUnusedOrDenseBeforeItIsSparse) {
  const auto lookup = [] {
    const Sequential net(Linear(3, lookup_rows), Linear(6, 3));
    net.ptr()->to(at::kDouble);
    return Problem{net.ptr(), [net](const Batch& batch, Place place) {
                     auto sum = net->ptr(1)->as<Linear>()->forward(batch.data);
                     if (place.update > 0) {
                       sum = sum + at::embedding(net->parameters()[0], lookups_in(batch), -1, false,
                                                 /*sparse=*/place.update > 3)
                                       .sum(1);
                     }
                     return at::mse_loss(sum, batch.target);
                   }};
  };
  EXPECT_TRUE(trains_like_one_process(
      {.make_problem = lookup, .updates = 7, .optimizers = {sgd_with(0.9)}}));
}

INSTANTIATE_TEST_SUITE_P(
    , SparseParity,
    ::testing::Values(
        SparseWay{"Default", {}},
        SparseWay{
            "AccumulatingWithALossScale",
            {.gradient_accumulation_steps = 3, .scaler = {.enabled = true, .growth_interval = 2}}},
        SparseWay{"OverlappedMpi", {.overlap_communication = true, .transport = Transport::Mpi}},
        SparseWay{"Zero1", sharded(SHARD_OPTIMIZER)},
        SparseWay{"Zero2", sharded(SHARD_GRAD_OP, {.gradient_accumulation_steps = 2})},
        SparseWay{"Zero3", sharded(FULL_SHARD, {.gradient_accumulation_steps = 2})}),
    [](const auto& way) { return way.param.name; });

class SparseTraining : public RankTest {
 protected:
  SparseTraining() { table->weight.detach().copy_(twin->weight.detach()); }

  static at::Tensor loss_on(Embedding& rows, const at::Tensor& tokens) {
    return rows(tokens).tanh().square().sum(1).mean();
  }
  static at::Tensor tokens_of(int64_t update, int64_t of_rank) {
    return lookups_in(batch_at({.update = update, .rank = of_rank}, 1)).flatten();
  }

  Embedding twin = (torch::manual_seed(0), make_sparse_table());
  Embedding table = make_sparse_table();
};

TEST_F(SparseTraining, LossWeightsCountAndAnEmptyBatchAddsNoRows) {
  SparseAdam adam(table->parameters(), 0.1);
  auto [model, optimizer] = accelerator->prepare(table, adam);
  std::vector<at::Tensor> parts;
  parts.reserve(ranks);
  for (int other = 0; other < ranks; ++other)
    parts.push_back(tokens_of(0, other).narrow(0, 0, int64_t{2} * other));
  accelerator->backward(loss_on(table, parts[rank]), 2.0 * rank);
  loss_on(twin, at::cat(parts)).backward();
  EXPECT_TRUE(table->weight.grad().indices().equal(twin->weight.grad().coalesce().indices()));
  EXPECT_TRUE(match({table->weight.grad()}, {twin->weight.grad().to_dense()}));
}

TEST_F(SparseTraining, AGradientThatIsKeptZeroedOrHeldBackByNoSyncIsCountedOnce) {
  SparseAdam adam(table->parameters(), SparseAdamOptions(0.1).eps(1e-4));
  SparseAdam oracle(twin->parameters(), SparseAdamOptions(0.1).eps(1e-4));
  auto [model, optimizer] = accelerator->prepare(table, adam);
  for (int64_t index = 0; index < 6; ++index) {
    {
      std::optional<Scope> scope;
      if (index % 3 == 1) scope.emplace(accelerator->no_sync());
      accelerator->backward(loss_on(table, tokens_of(index, rank)));
    }
    for (int other = 0; other < ranks; ++other)
      (loss_on(twin, tokens_of(index, other)) / ranks).backward();
    if (index % 3 < 2) continue;
    optimizer.step();
    optimizer.zero_grad(/*set_to_none=*/false);
    oracle.step();
    oracle.zero_grad();
  }
  EXPECT_TRUE(match({table->weight}, {twin->weight}));
}

TEST_F(SparseTraining, ARankThatHasJoinedKeepsUpWithTheOthers) {
  SparseAdam adam(table->parameters(), SparseAdamOptions(0.1).eps(1e-4));
  SparseAdam oracle(twin->parameters(), SparseAdamOptions(0.1).eps(1e-4));
  const auto model = accelerator->prepare(table);
  const auto optimizer = accelerator->prepare(adam);
  accelerator->join_uneven_inputs([&] {
    for (int update = 0; update <= rank; ++update) {
      accelerator->backward(loss_on(table, tokens_of(update, rank)));
      optimizer.step();
      table->zero_grad();
    }
  });
  for (int update = 0; update < ranks; ++update) {
    for (int other = update; other < ranks; ++other)
      (loss_on(twin, tokens_of(update, other)) / (ranks - update)).backward();
    oracle.step();
    oracle.zero_grad();
  }
  EXPECT_TRUE(match({table->weight}, {twin->weight}));
}

TEST_F(SparseTraining, AHookSeesNeitherASparseTableNorRoomForOne) {
  for (const bool is_module : {true, false}) {
    restart({});
    const Sequential net(Embedding(EmbeddingOptions(5000, 3).sparse(is_module)), Linear(3, 3));
    const auto model = accelerator->prepare(net);
    int64_t largest = 0;
    accelerator->register_comm_hook([&](const GradBucket& bucket) {
      largest = std::max(largest, bucket.buffer().numel());
      bucket.all_reduce(bucket.buffer(), Reduction::Mean);
    });
    const auto table_weight = net->parameters()[0];
    for (int update = 0; update < 3; ++update) {
      // Only its first sparse gradient tells that a weight of another module is a table.
      if (!is_module) largest = 0;
      const auto rows = update == 0
                            ? at::ones({1, 3})
                            : at::embedding(table_weight, at::tensor({rank}), -1, false, true);
      net.ptr()->zero_grad();
      accelerator->backward(net->ptr(1)->as<Linear>()->forward(rows).sum());
    }
    EXPECT_TRUE(largest > 0 && largest < 100) << largest;
    EXPECT_EQ(table_weight.grad()._nnz(), ranks);
  }
}

TEST_F(SparseTraining, LowPrecisionKeepsGradientsSparseAndAnOverflowOnOneRankSkipsTheUpdate) {
  for (const Options& options :
       {Options{.mixed_precision = PrecisionType::FP16, .scaler = {.init_scale = 8}},
        Options{.mixed_precision = PrecisionType::BF16, .amp_level = AmpLevel::O2}}) {
    restart(options);
    torch::manual_seed(0);
    Sequential net(Embedding(EmbeddingOptions(lookup_rows, 3).sparse(true)), Linear(3, 3));
    const auto weight = net->parameters()[0];
    for (int other = 0; other < ranks; ++other)
      (net->forward(tokens_of(0, other)).sum() / ranks).backward();
    const auto expected = weight.grad().to_dense();
    net->zero_grad();
    SparseAdam adam({weight}, 0.1);
    auto [model, optimizer] = accelerator->prepare(net, adam);
    accelerator->backward(model(tokens_of(0, rank)).sum());
    EXPECT_TRUE(weight.grad().is_sparse());
    EXPECT_TRUE(match({weight.grad()}, {expected}, 0.03));
    if (options.mixed_precision != PrecisionType::FP16) continue;
    accelerator->backward(model(tokens_of(0, rank)).sum() * (rank == 1 ? 1e30 : 1));
    optimizer.step();
    EXPECT_TRUE(optimizer.step_was_skipped());
  }
}

TEST_F(SparseTraining, ARowInUseThatDiffersBetweenRanksIsFound) {
  SparseAdam adam(table->parameters());
  const auto model = accelerator->prepare(table);
  const auto optimizer = accelerator->prepare(adam);
  accelerator->backward(loss_on(table, at::tensor({rank})));
  optimizer.step();
  optimizer.zero_grad();
  table->weight.data()[7] += rank;
  accelerator->backward(loss_on(table, at::tensor({7 * rank})));
  EXPECT_TRUE(refuses([&] { optimizer.step(); }, {"differs between rank 0 and rank 1"}));
}

TEST_F(SparseTraining, ShardingLeavesATorchScriptTableWhole) {
  restart(sharded(FULL_SHARD));
  torch::jit::Module script("Table");
  script.register_parameter("weight", table->weight, /*is_buffer=*/false);
  script.define(
      "def forward(self, x):\n  return torch.embedding(self.weight, x, -1, False, True)\n");
  const auto model = accelerator->prepare(script);
  accelerator->backward(script.forward({at::tensor({rank})}).toTensor().sum());
  EXPECT_EQ(numbers_of(table->weight.grad().indices()[0]), count_to(ranks));
}

TEST_F(SparseTraining, TensorParallelismLeavesTheTableWhole) {
  restart({.tp_size = ranks});
  const VocabParallelEmbedding whole(twin->options);
  whole.ptr()->to(at::kDouble);
  whole->weight.detach().copy_(twin->weight.detach());
  SparseAdam adam(whole->parameters(), 0.1);
  SparseAdam oracle(twin->parameters(), 0.1);
  auto [model, optimizer] = accelerator->prepare(beside_a_divided_layer(whole.ptr()), adam);
  for (int update = 0; update < 3; ++update) {
    accelerator->backward(whole.ptr()->forward(tokens_of(update, 0)).tanh().square().sum(1).mean());
    optimizer.step();
    optimizer.zero_grad();
    loss_on(twin, tokens_of(update, 0)).backward();
    oracle.step();
    oracle.zero_grad();
  }
  EXPECT_TRUE(match({whole->weight}, {twin->weight}));
}

// Adds rows of a table that other stages have too, or else multiplies by all of it.
struct TableStageImpl : Module {
  TableStageImpl(const Embedding& shared, int64_t own_row)
      : table(register_module("table", shared)), row(own_row) {}
  at::Tensor forward(const at::Tensor& input) {
    return (input + (row < 0 ? table->weight.mean(0) : table(at::tensor({row})))).tanh();
  }
  Embedding table;
  int64_t row;
};
TORCH_MODULE(TableStage);

TEST_F(SparseTraining, ATableThatStagesShareGetsTheSumOfTheirGradients) {
  for (const bool ends_dense : {false, true}) {
    restart({.pp_size = ranks, .num_micro_batches = 2});
    const auto stages_over = [&](const Embedding& rows) {
      Pipeline stages;
      for (int stage = 0; stage < ranks; ++stage)
        stages->add_stage(TableStage(rows, ends_dense && stage == ranks - 1 ? -1 : stage));
      return stages;
    };
    const MakeOptimizer make = ends_dense ? sgd_with(0.9) : lazy_adam();
    const auto own = make(table->parameters());
    const auto oracle = make(twin->parameters());
    const auto model = accelerator->prepare(stages_over(table));
    const auto optimizer = accelerator->prepare(*own);
    const auto loss = [](const at::Tensor& output, const at::Tensor& target) {
      return at::mse_loss(output, target);
    };
    for (int update = 0; update < 3; ++update) {
      const Batch batch(batch_at({.update = update}).data.narrow(1, 0, 3),
                        batch_at({.update = update}).target);
      accelerator->pipeline_step(model, batch, loss);
      optimizer.step();
      optimizer.zero_grad();
      loss(stages_over(twin)->forward(batch.data), batch.target).backward();
      oracle->step();
      oracle->zero_grad();
    }
    EXPECT_TRUE(match({table->weight}, {twin->weight}));
  }
}

TEST_F(SparseTraining, ResumesExactlyUnderAnyStrategyAndOnOtherRanks) {
  const detail::TemporaryFolder own;
  const std::filesystem::path folder = accelerator->broadcast_object(own.path().string());
  const auto backward = [&](Embedding& rows, int64_t update, bool varies_by_rank) {
    if (varies_by_rank) return accelerator->backward(loss_on(rows, tokens_of(update, rank)));
    for (int other = 0; other < ranks; ++other)
      accelerator->backward(loss_on(rows, tokens_of(update, other)) / ranks);
  };
  for (const MakeOptimizer& make : {lazy_adam(), sgd_with(0.9), sparse_adagrad()}) {
    const auto train = [&](const Options& options, int64_t first, bool varies_by_rank = true) {
      restart(options);
      torch::manual_seed(first);
      Embedding rows = make_sparse_table();
      const auto plain = make(rows->parameters());
      LinearDecayLR decay(*plain, {.total_steps = 9});
      auto [model, optimizer, scheduler] =
          accelerator->prepare(beside_a_divided_layer(rows.ptr()), *plain, decay);
      if (first > 0) accelerator->load_state(folder / "saved");
      for (int64_t update = first; update < 6; ++update) {
        if (update == 3 && first == 0) accelerator->save_state(folder / "saved");
        backward(rows, update, varies_by_rank);
        optimizer.step();
        scheduler.step();
        optimizer.zero_grad();
      }
      return accelerator->get_state_dict(model).values();
    };
    const Weights straight = train({}, 0);
    EXPECT_TRUE(match(train({}, 3), straight, 0));
    EXPECT_TRUE(match(train({.tp_size = ranks}, 3, /*varies_by_rank=*/false), straight));
    Options in_parts = sharded(FULL_SHARD);
    in_parts.state_dict_type = StateDictType::SHARDED_STATE_DICT;
    EXPECT_TRUE(match(train(in_parts, 0), straight, 0));
    EXPECT_TRUE(match(train({}, 3), straight, 0));
    static_cast<void>(train({.tp_size = ranks}, 0, /*varies_by_rank=*/false));
    EXPECT_TRUE(match(train(in_parts, 3), straight));
  }
  accelerator->wait_for_everyone();
}

}  // namespace
}  // namespace accel::tests
