// Models whose buffers are sparse tensors.
#include "support/training.hpp"

namespace accel::tests {
namespace {

using namespace torch::nn;

// Lower triangles, with more entries and larger values for a greater `variant`.
at::Tensor triangle(int64_t variant) {
  return (at::arange(1, 17, at::kDouble).view({4, 4}) * (variant + 1)).tril(variant - 1);
}

struct GraphImpl : Module {
  explicit GraphImpl(int64_t variant) {
    const at::Tensor dense = triangle(variant);
    adjacency = register_buffer("adjacency", dense.to_sparse());
    register_buffer("by_row", dense.to_sparse_csr());
    register_buffer("in_blocks", dense.to_sparse_bsc({2, 1}));
    register_buffer("counts", dense.to(at::kLong).to_sparse(1));
    // It would take 4 TB if it were dense.
    constexpr int64_t nodes = 1'000'000;
    huge =
        register_buffer("huge", at::sparse_coo_tensor(at::tensor({variant, nodes - 1}).view({2, 1}),
                                                      at::ones({1}), {nodes, nodes}));
    layer->to(at::kDouble);
    register_module("divided", ColumnParallelLinear(1, 12));
  }
  at::Tensor forward(const at::Tensor& input) { return at::mm(adjacency, layer(input)); }

  Linear layer = register_module("layer", Linear(6, 3));
  at::Tensor adjacency;
  at::Tensor huge;
};
TORCH_MODULE(Graph);

void expect_variant(const torch::OrderedDict<std::string, at::Tensor>& tensors, int64_t variant) {
  for (const auto& expected : Graph(variant)->named_buffers()) {
    const at::Tensor& actual = tensors[expected.key()];
    ASSERT_EQ(actual.layout(), expected->layout()) << expected.key();
    const auto entries = actual.to_sparse().coalesce();
    const auto wanted = expected->to_sparse().coalesce();
    EXPECT_EQ(entries.sizes(), wanted.sizes());
    EXPECT_TRUE(entries.indices().equal(wanted.indices())) << expected.key();
    EXPECT_TRUE(entries.values().equal(wanted.values())) << expected.key();
  }
  EXPECT_TRUE(tensors["adjacency"].is_coalesced());
}

class SparseBuffers : public RankTest {
 protected:
  ~SparseBuffers() override { accelerator->wait_for_everyone(); }

  detail::TemporaryFolder own_folder;
  std::filesystem::path folder = accelerator->broadcast_object(own_folder.path().string());
};

TEST_F(SparseBuffers, GetRankZerosEntriesAndKeepThemInTraining) {
  for (const Options& options :
       {Options(), sharded(ShardingStrategy::FULL_SHARD), Options{.tp_size = ranks}}) {
    restart(options);
    const auto model = accelerator->prepare(Graph(rank));
    expect_variant(model->named_buffers(), 0);
    accelerator->backward(model(batch_at({}).data).sum());
    expect_variant(accelerator->get_state_dict(model), 0);
  }
}

TEST_F(SparseBuffers, ThatRanksHaveChangedGetTheirMeanOrForIntegersRankZerosValues) {
  Graph net(0);
  const auto model = accelerator->prepare(net);
  const auto buffers = net->named_buffers();
  for (const auto& changed : Graph(rank)->named_buffers()) {
    if (!changed->is_sparse()) buffers[changed.key()].resize_as_sparse_(*changed);
    buffers[changed.key()].copy_(*changed);
  }
  accelerator->backward(model(batch_at({}).data).sum());
  at::Tensor mean = at::zeros({4, 4}, at::kDouble);
  for (int other = 0; other < ranks; ++other) mean += triangle(other) / ranks;
  EXPECT_TRUE(
      match({buffers["adjacency"], buffers["by_row"], buffers["in_blocks"]}, {mean, mean, mean}));
  EXPECT_EQ(buffers["in_blocks"].layout(), at::kSparseBsc);
  EXPECT_TRUE(buffers["counts"].to_dense().equal(triangle(0).to(at::kLong)));
  EXPECT_TRUE(close(net->huge.values(), at::full({ranks}, 1.0 / ranks), 1e-6));
}

TEST_F(SparseBuffers, ComeBackFromEveryKindOfCheckpointAlsoIfEachRankHasItsOwn) {
  for (const bool is_shared : {true, false}) {
    for (const auto layout : {StateDictType::FULL_STATE_DICT, StateDictType::SHARDED_STATE_DICT}) {
      Options options = sharded(ShardingStrategy::FULL_SHARD, {.broadcast_buffers = is_shared});
      options.state_dict_type = layout;
      options.async_save = is_shared;
      restart(options);
      {
        const auto model = accelerator->prepare(Graph(rank + 1));
        accelerator->save_state(folder / "state");
        accelerator->end_training();
      }
      restart(options);
      const auto model = accelerator->prepare(Graph(0));
      accelerator->load_state(folder / "state");
      expect_variant(model->named_buffers(), is_shared ? 1 : rank + 1);
    }
  }
}

TEST_F(SparseBuffers, AreExportedAndLoadedWithoutBecomingDense) {
  const auto model = accelerator->prepare(Graph(2));
  for (const bool is_safe : {true, false}) {
    const auto path = folder / fmt::to_string(is_safe);
    accelerator->save_model(model, path, {.max_shard_size = 200, .safe_serialization = is_safe});
    const Graph loaded(0);
    load_checkpoint_in_model(loaded, path);
    expect_variant(loaded->named_buffers(), 2);
  }
}

TEST_F(SparseBuffers, AWeightThatIsItselfSparseIsRefusedByName) {
  Linear net(2, 2);
  net->register_parameter("edges", at::eye(2).to_sparse());
  EXPECT_TRUE(refuses([&] { static_cast<void>(accelerator->prepare(net)); },
                      {"dense weights", "edges is a Sparse"}));
}

}  // namespace
}  // namespace accel::tests
