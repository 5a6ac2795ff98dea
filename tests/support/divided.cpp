#include "support/divided.hpp"

#include <ATen/CPUGeneratorImpl.h>

#if ACCEL_HAS_MPI
#include <accel/mpi.hpp>
#endif

namespace accel::tests {
namespace {

namespace nn = torch::nn;

constexpr int64_t tiny_width = 8;
constexpr int64_t tiny_head = 2;
constexpr int64_t tiny_context = 4;

template <bool Parallel>
struct TinyEmbedding : nn::Module {
  using Table = std::conditional_t<Parallel, VocabParallelEmbedding, nn::Embedding>;

  at::Tensor forward(const at::Tensor& tokens) {
    const auto x = table(tokens) + positions;
    return Parallel ? split(x) : x;
  }

  Table table = register_module(
      "table", Table(nn::EmbeddingOptions(tiny_vocabulary, tiny_width).padding_idx(7)));
  at::Tensor positions = register_parameter("positions", torch::randn({tiny_context, tiny_width}));
  SplitSequence split = register_module("split", SplitSequence());
};

template <bool Parallel>
struct TinyBlock : nn::Module {
  using Column = std::conditional_t<Parallel, ColumnParallelLinear, nn::Linear>;
  using Row = std::conditional_t<Parallel, RowParallelLinear, nn::Linear>;

  explicit TinyBlock(bool marks_region) : recomputes(marks_region) {}

  static Column make_qkv() {
    if constexpr (Parallel) {
      return Column(tiny_width, 3 * tiny_width,
                    ColumnParallelOptions{.parts = {tiny_width, tiny_width, tiny_width}});
    } else {
      return Column(tiny_width, 3 * tiny_width);
    }
  }

  at::Tensor compute(at::Tensor x) {
    const auto heads = qkv(norm(x)).unflatten(2, {-1, tiny_head}).transpose(1, 2).chunk(3, 1);
    x = x +
        out(heads[0].matmul(heads[1].mT()).softmax(-1).matmul(heads[2]).transpose(1, 2).flatten(2));
    return x + down(up(x).tanh());
  }
  at::Tensor forward(const at::Tensor& x) {
    return recomputes ? checkpoint([this](const at::Tensor& y) { return compute(y); }, x)
                      : compute(x);
  }

  bool recomputes;
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector{tiny_width}));
  Column qkv = register_module("qkv", make_qkv());
  Row out = register_module("out", Row(tiny_width, tiny_width));
  Column up = register_module("up", Column(tiny_width, 2 * tiny_width));
  Row down = register_module("down", Row(2 * tiny_width, tiny_width));
};

template <bool Parallel>
struct TinyHead : nn::Module {
  using Table = TinyEmbedding<Parallel>::Table;
  explicit TinyHead(const Table& tied) : table(register_module("table", tied)) {}

  at::Tensor forward(const at::Tensor& x) {
    if constexpr (Parallel) {
      return table->logits(norm(x));
    } else {
      return at::linear(norm(x), table->weight);
    }
  }

  Table table;
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector{tiny_width}));
};

template <bool Parallel>
nn::Sequential make_transformer(bool recomputes) {
  // Rank 0's values must reach the others.
  torch::manual_seed(Parallel ? Accelerator::instance().process_index() : 0);
  const auto embedding = std::make_shared<TinyEmbedding<Parallel>>();
  nn::Sequential net(embedding);
  for (int block = 0; block < 4; ++block)
    net->push_back(std::make_shared<TinyBlock<Parallel>>(recomputes));
  net->push_back(std::make_shared<TinyHead<Parallel>>(embedding->table));
  net->to(at::kDouble);
  return net;
}

// LibTorch lists a tied weight under each name, and would update it twice.
Weights distinct_weights(const nn::Sequential& net) {
  Weights weights;
  for (const at::Tensor& weight : net->parameters()) {
    const auto is_it = [&](const at::Tensor& other) { return other.is_same(weight); };
    if (std::ranges::none_of(weights, is_it)) weights.push_back(weight);
  }
  return weights;
}

}  // namespace

nn::Sequential make_parallel_transformer(bool recomputes) {
  return make_transformer<true>(recomputes);
}
nn::Sequential make_plain_transformer() { return make_transformer<false>(false); }

Batch tokens_at(int64_t index) {
  const auto generator = at::detail::createCPUGenerator(index);
  const auto draw = [&] {
    return at::randint(tiny_vocabulary, {12, tiny_context}, generator, at::kLong);
  };
  Batch batch(draw(), draw());
  batch.target.masked_fill_(draw() < 3, -100)[0].fill_(-100);
  return batch;
}

at::Tensor plain_token_loss(const at::Tensor& logits, const at::Tensor& target) {
  return nn::functional::cross_entropy(logits.flatten(0, 1), target.flatten());
}

DividedJob::DividedJob(const MakeOptimizer& make_optimizer, nn::Sequential module)
    : net(std::move(module)),
      plain_optimizer(make_optimizer(distinct_weights(net))),
      model(Accelerator::instance().prepare(net)),
      optimizer(Accelerator::instance().prepare(*plain_optimizer)) {}

at::Tensor DividedJob::backward(int64_t index) const {
  Accelerator& accelerator = Accelerator::instance();
  const Batch all = tokens_at(index);
  const Batch own(on_device(accelerator.split_between_processes(all.data)),
                  on_device(accelerator.split_between_processes(all.target)));
  return accelerator.pipeline_step(
      model, own,
      [](const at::Tensor& logits, const at::Tensor& target) {
        return vocab_parallel_cross_entropy(logits, target, tiny_vocabulary);
      },
      {.weight = [](const at::Tensor& target) { return (target >= 0).sum().item<double>(); }});
}

at::Tensor DividedJob::update(int64_t index) const {
  Accelerator& accelerator = Accelerator::instance();
  const int64_t window = accelerator.gradient_accumulation_steps();
  at::Tensor norm;
  for (int64_t batch = 0; batch < window; ++batch) {
    const auto scope = accelerator.accumulate();
    backward((index * window) + batch);
    norm = accelerator.clip_grad_norm_(net->parameters(), 0.5);
    optimizer.step();
    optimizer.zero_grad();
  }
  return norm;
}

AssertionResult DividedJob::has_weights_of(const nn::Sequential& plain, double tolerance) const {
  const auto state = Accelerator::instance().get_state_dict(model);
  if (state.keys() != plain->named_parameters().keys()) return AssertionResult(false) << "names";
  for (const auto& item : plain->named_parameters()) {
    auto same = close(state[item.key()].to(at::kDouble), item.value(), tolerance);
    if (!same) return same << " (" << item.key() << ")";
  }
  return AssertionResult(true);
}

Oracle::Oracle(const MakeOptimizer& make_optimizer)
    : net(make_plain_transformer()), optimizer(make_optimizer(distinct_weights(net))) {}

at::Tensor Oracle::update(int64_t index, int64_t window) {
  Weights data;
  Weights targets;
  for (int64_t batch = index * window; batch < (index + 1) * window; ++batch) {
    data.push_back(tokens_at(batch).data);
    targets.push_back(tokens_at(batch).target);
  }
  optimizer->zero_grad();
  plain_token_loss(net->forward(at::cat(data)), at::cat(targets)).backward();
  const double norm = nn::utils::clip_grad_norm_(distinct_weights(net), 0.5);
  optimizer->step();
  return at::scalar_tensor(norm, at::kDouble);
}

AssertionResult DividedTest::trains_like_one_process(const Options& options, bool recomputes) {
  restart(options);
  for (const MakeOptimizer& make_optimizer : Recipe().optimizers) {
    Oracle oracle(make_optimizer);
    const DividedJob job(make_optimizer, make_parallel_transformer(recomputes));
    for (int64_t index = 0; index < 3; ++index) {
      const auto expected = oracle.update(index, accelerator->gradient_accumulation_steps());
      auto same = close(job.update(index), expected, 1e-10);
      if (!same) return same << " (the norm in update " << index << ")";
    }
    if (auto same = job.has_weights_of(oracle.net, 1e-9); !same) return same;
  }
  return AssertionResult(true);
}

void DividedTest::restart_alone() {
  restart({});
#if ACCEL_HAS_MPI
  if (ranks == 1) return;
  accelerator->wait_for_everyone();
  accelerator.reset();
  accelerator = std::make_unique<Accelerator>(borrow(MPI_COMM_SELF));
#endif
}

AssertionResult DividedTest::exchanges_checkpoints(Options options) {
  const detail::TemporaryFolder own;
  const std::filesystem::path folder = accelerator->broadcast_object(own.path().string());
  Oracle oracle;
  for (int64_t index = 0; index < 3; ++index) oracle.update(index);
  restart_alone();
  if (const DividedJob first; rank == 0 || accelerator->use_distributed()) {
    first.update(0);
    accelerator->save_state(folder / "start");
  }
  for (const bool is_sharded : {false, true}) {
    options.state_dict_type =
        is_sharded ? StateDictType::SHARDED_STATE_DICT : StateDictType::FULL_STATE_DICT;
    options.async_save = is_sharded == (ranks == 2);
    restart(options);
    const DividedJob divided;
    accelerator->load_state(folder / "start");
    divided.update(1);
    accelerator->save_state(folder / fmt::to_string(is_sharded));
    accelerator->load_state(folder / fmt::to_string(is_sharded));
    divided.update(2);
    if (auto same = divided.has_weights_of(oracle.net, 1e-9); !same) return same << " (divided)";
    accelerator->save_model(divided.model, folder / "export");
  }

  restart_alone();
  for (const char* saved : {"false", "true"}) {
    const DividedJob last;
    accelerator->load_state(folder / saved);
    last.update(2);
    if (auto same = last.has_weights_of(oracle.net, 1e-9); !same)
      return same << " (alone, from sharded=" << saved << ")";
  }
  const auto exported = make_plain_transformer();
  load_checkpoint_in_model(exported, folder / "export");
  restart({});
  accelerator->wait_for_everyone();
  return match(exported->parameters(), oracle.net->parameters(), 1e-9);
}

}  // namespace accel::tests
