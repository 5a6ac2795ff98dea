// Training on data that do not divide evenly, against one process with the global batch.
#include "support/divided.hpp"
#include "support/loading.hpp"

namespace accel::tests {
namespace {

using enum ShardingStrategy;
namespace nn = torch::nn;

constexpr int64_t global_batch = 24;

// It uses what commonly fails on a batch of no rows, or of one.
struct FragileImpl : nn::Module {
  explicit FragileImpl(bool normalises) {
    if (normalises) norm = register_module("norm", nn::BatchNorm1d(8));
    to(at::kDouble);
  }
  at::Tensor forward(const at::Tensor& images) {
    TORCH_CHECK(images.abs().max().item<double>() < 100);
    auto x = conv(images);
    x = x.view({x.size(0), -1});
    if (norm) x = norm(x);
    const auto tokens = x.reshape({x.size(0), -1, 4}).transpose(0, 1);
    x = std::get<0>(attention(tokens, tokens, tokens)) + std::get<0>(lstm(tokens));
    if (is_training()) average.lerp_(images.mean({0, 1, 2}), 0.5);
    return head(x.mean(0));
  }

  nn::Conv2d conv = register_module("conv", nn::Conv2d(1, 2, 2));
  nn::BatchNorm1d norm{nullptr};
  nn::MultiheadAttention attention = register_module("attention", nn::MultiheadAttention(4, 2));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(4, 4));
  nn::Linear head = register_module("head", nn::Linear(4, 3));
  at::Tensor average = register_buffer("average", at::zeros({3}));
};
TORCH_MODULE(Fragile);

// `all` stands for gather, and `total` for reduce.
using Collect = std::function<at::Tensor(const at::Tensor&)>;
using RaggedLoss = std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target,
                                            const Collect& all, const Collect& total)>;

at::Tensor squared_error(const at::Tensor& output, const at::Tensor& target, const Collect& /*all*/,
                         const Collect& /*total*/) {
  return (output - target.unsqueeze(1)).square().mean();
}

at::Tensor classification(const at::Tensor& output, const at::Tensor& target,
                          const Collect& /*all*/, const Collect& /*total*/) {
  return nn::functional::cross_entropy(output, target);
}

at::Tensor own_rows_against_all(const at::Tensor& output, const at::Tensor& /*target*/,
                                const Collect& all, const Collect& total) {
  const auto centre = total(output.sum(0)) / global_batch;
  return (output - centre).matmul(all(output.tanh()).t()).logsumexp(1).mean();
}

struct RaggedCase {
  int64_t samples = 0;
  RaggedLoss loss = squared_error;
  Options options{};
  bool normalises = false;
  std::optional<bool> even_batches{};
  bool draws_by_hand = false;
};

class LastBatch : public LoaderTest {
 protected:
  AssertionResult matches_one_process(const RaggedCase& chosen) {
    const int64_t window = chosen.options.gradient_accumulation_steps.value_or(1);
    torch::manual_seed(1);
    const Batch data{at::randn({chosen.samples, 1, 3, 3}, at::kDouble),
                     at::randint(3, {chosen.samples}, at::kLong)};
    Fragile plain(chosen.normalises);
    torch::optim::SGD plain_sgd(plain->parameters(), 0.3);
    const Collect itself = [](const at::Tensor& tensor) { return tensor; };
    for (int64_t first = 0; first < chosen.samples; first += global_batch * window) {
      const int64_t end = std::min(chosen.samples, first + (global_batch * window));
      for (int64_t part = first; part < end; part += global_batch) {
        const auto target = data.target.slice(0, part, part + global_batch);
        const auto loss = chosen.loss(plain(data.data.slice(0, part, part + global_batch)), target,
                                      itself, itself);
        (loss * target.size(0) / (end - first)).backward();
      }
      plain_sgd.step();
      plain_sgd.zero_grad();
    }

    restart_with(chosen.options);
    torch::manual_seed(1);
    (void)at::randn_like(data.data);
    (void)at::randint(3, {chosen.samples}, at::kLong);
    Fragile net(chosen.normalises);
    torch::optim::SGD sgd(net->parameters(), 0.3);
    const auto [model, optimizer, loader] =
        accelerator->prepare(net, sgd,
                             DataLoader(data, {.batch_size = global_batch,
                                               .even_batches = chosen.even_batches,
                                               .split_batches = true}));
    const auto step = [&, model = model, optimizer = optimizer](const Batch& batch) {
      const auto loss = chosen.loss(
          model(batch.data), batch.target,
          [&](const at::Tensor& own) { return accelerator->gather(own); },
          [&](const at::Tensor& own) { return accelerator->reduce(own); });
      EXPECT_TRUE(loss.isfinite().item<bool>());
      accelerator->backward(loss);
      optimizer.step();
      optimizer.zero_grad();
    };
    if (chosen.draws_by_hand) {
      auto next = loader.begin();
      for (int64_t left = loader.size(); left > 0; --left) {
        const Batch batch = *next;
        if (++next == loader.end()) next = loader.begin();
        step(batch);
      }
    } else {
      for (const Batch& batch : loader) step(batch);
    }
    const auto state = accelerator->get_state_dict(model);
    auto expected = plain->named_parameters();
    if (window == 1) expected.update(plain->named_buffers());
    for (const auto& entry : expected) {
      if (auto same = close(state[entry.key()], entry.value(), 1e-10); !same)
        return same << " in " << entry.key();
    }
    return ::testing::AssertionSuccess();
  }
};

TEST_F(LastBatch, OfAnySizeTrainsLikeOneProcess) {
  for (const int64_t samples : {1, 25, 26, 29, 47}) {
    EXPECT_TRUE(matches_one_process({.samples = samples})) << samples;
    EXPECT_TRUE(matches_one_process({.samples = samples, .loss = classification})) << samples;
  }
}

TEST_F(LastBatch, CountsByItsRowsInAWindowUnderEveryStrategy) {
  for (const auto strategy : {NO_SHARD, SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD}) {
    const Options options =
        sharded(strategy, {.gradient_accumulation_steps = 2, .scaler = {.enabled = true}});
    EXPECT_TRUE(matches_one_process({.samples = 73, .options = options}));
    EXPECT_TRUE(
        matches_one_process({.samples = 49, .loss = own_rows_against_all, .options = options}));
    EXPECT_TRUE(
        matches_one_process({.samples = 25, .loss = own_rows_against_all, .options = options}));
  }
}

TEST_F(LastBatch, GivesBatchNormTheStatisticsOfTheRealRows) {
  for (const int64_t samples : {26, 27, 29}) {
    EXPECT_TRUE(matches_one_process({.samples = samples, .normalises = true})) << samples;
    EXPECT_TRUE(matches_one_process(
        {.samples = samples, .options = sharded(FULL_SHARD), .normalises = true}));
  }
}

TEST_F(LastBatch, ThatIsPaddedLeavesGradientsAndStatisticsAlone) {
  for (const RaggedLoss& loss : {RaggedLoss(squared_error), RaggedLoss(classification)})
    EXPECT_TRUE(matches_one_process(
        {.samples = 27, .loss = loss, .normalises = true, .even_batches = true}));
}

TEST_F(LastBatch, OfOneRowInPreShardedDataPassesBatchNorm) {
  const auto make_net = [] {
    torch::manual_seed(0);
    nn::Sequential net(nn::Linear(2, 3), nn::BatchNorm1d(3));
    net->to(at::kDouble);
    return net;
  };
  auto plain = make_net();
  const auto rows = at::randn({ranks + 2, 2}, at::kDouble);
  const auto labels = at::arange(ranks + 2) % 3;
  nn::functional::cross_entropy(plain->forward(rows), labels).backward();

  auto net = make_net();
  const int64_t begin = rank == 0 ? 0 : rank + 2;
  const auto [model, loader] = accelerator->prepare(
      net, DataLoader(Batch(rows.slice(0, begin, rank + 3), labels.slice(0, begin, rank + 3)),
                      {.batch_size = 4, .pre_sharded = true}));
  for (const Batch& batch : loader) {
    accelerator->backward(nn::functional::cross_entropy(model(batch.data), batch.target));
    EXPECT_TRUE(close(accelerator->gather(batch.data), rows, 0));
    EXPECT_TRUE(close(accelerator->gather_for_metrics(batch.data), rows, 0));
  }
  EXPECT_TRUE(match(gradients_of(net->parameters()), gradients_of(plain->parameters())));
  EXPECT_TRUE(match(net->buffers(), plain->buffers()));
}

TEST_F(LastBatch, IsFoundWhenTheIteratorHasAlreadyMovedOn) {
  EXPECT_TRUE(matches_one_process(
      {.samples = 73, .options = {.gradient_accumulation_steps = 2}, .draws_by_hand = true}));
}

TEST_F(LastBatch, TrainsADividedModelLikeOneProcess) {
  ACCEL_REQUIRE_RANKS(4);
  torch::manual_seed(0);
  const Batch tokens{at::randint_like(tokens_at(0).data.slice(0, 0, 9), tiny_vocabulary),
                     at::randint_like(tokens_at(0).data.slice(0, 0, 9), tiny_vocabulary)};
  Oracle oracle(make_sgd);
  for (const int64_t first : {0, 8}) {
    plain_token_loss(oracle.net->forward(tokens.data.slice(0, first, first + 8)),
                     tokens.target.slice(0, first, first + 8))
        .backward();
    oracle.optimizer->step();
    oracle.optimizer->zero_grad();
  }
  for (const Options& options :
       {Options{.tp_size = 2}, Options{.pp_size = 2, .num_micro_batches = 3}}) {
    restart_with(sharded(FULL_SHARD, options));
    const DividedJob job(make_sgd);
    for (const Batch& batch :
         accelerator->prepare(DataLoader(tokens, {.batch_size = 8, .split_batches = true}))) {
      accelerator->pipeline_step(
          job.model, batch, [](const at::Tensor& logits, const at::Tensor& target) {
            return vocab_parallel_cross_entropy(logits, target, tiny_vocabulary);
          });
      job.optimizer.step();
      job.optimizer.zero_grad();
    }
    EXPECT_TRUE(job.has_weights_of(oracle.net));
  }
}

TEST_F(LastBatch, OfASecondLoaderClosesNoWindow) {
  restart_with({.gradient_accumulation_steps = 4});
  const auto loader = prepare(at::arange(6 * ranks), {});
  const auto replay = prepare(at::arange(2 * ranks), {});
  auto next = replay.begin();
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::string closes;
    for ([[maybe_unused]] const auto& batch : loader) {
      if (next == replay.end()) next = replay.begin();
      (void)*next;
      ++next;
      const auto scope = accelerator->accumulate();
      closes += accelerator->sync_gradients() ? 'y' : 'n';
    }
    EXPECT_EQ(closes, "nnnyny");
  }
}

TEST_F(LastBatch, ThatIsEmptyExplainsAnOperatorsRefusal) {
  ACCEL_REQUIRE_RANKS(2);
  for (const auto& batch : prepare(at::ones({1, 2}), {})) {
    if (rank > 0) EXPECT_TRUE(refuses([&] { (void)batch[0]; }, {"batch is empty", "even_batches"}));
  }
  EXPECT_TRUE(at::empty({0}).mean().isnan().item<bool>());
}

}  // namespace
}  // namespace accel::tests
