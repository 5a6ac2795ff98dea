#include "support/trainer.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include <fstream>
#include <numeric>

#include "formats/files.hpp"
#include "optim/optimizer_state.hpp"

namespace accel::tests {
namespace {

Zoo make_zoo(uint64_t seed) {
  const Accelerator& accelerator = Accelerator::instance();
  set_seed(seed, {.device_specific = accelerator.num_processes() > 1});
  return {};
}

at::Tensor make_rows() { return at::randn({29, 12}, at::detail::createCPUGenerator(1)); }

// Sharded state is a vector in the weight's memory order.
at::Tensor whole_state(const at::Tensor& state, const at::Tensor& weight) {
  const Accelerator& accelerator = Accelerator::instance();
  const int shards = accelerator.state().mesh.size(Axis::Shard);
  if (shards == 1 && state.sizes() == weight.sizes()) return state.clone();
  auto parts = accelerator.gather_object(std::vector{state});
  parts.resize(shards);
  return at::cat(parts).as_strided(weight.sizes(), weight.strides());
}

}  // namespace

ZooImpl::ZooImpl() {
  conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
  register_module("conv", conv);
  register_module("norm", norm);
  register_module("mix", mix);
  tied = register_parameter("tied", mix->weight);
  gain = register_parameter("gain", torch::ones({1}));
}

at::Tensor ZooImpl::forward(const at::Tensor& rows) {
  const auto features = norm(conv(rows.view({-1, 2, 2, 3})).flatten(1));
  return at::dropout(mix(features).tanh(), 0.2, is_training()).matmul(tied) * gain;
}

Trainer::Trainer(const TrainerOptions& options)
    : net(make_zoo(options.seed)),
      plain_optimizer(options.make_optimizer(net->parameters())),
      cosine(*plain_optimizer, {.total_steps = 50}),
      model(Accelerator::instance().prepare(net)),
      optimizer(Accelerator::instance().prepare(*plain_optimizer)),
      scheduler(Accelerator::instance().prepare(cosine)),
      loader(Accelerator::instance().prepare(DataLoader(make_rows(), options.loader))) {
  Accelerator::instance().register_for_checkpointing(updates);
  Accelerator::instance().register_per_rank_state(own_losses, [](const std::vector<double>& saved) {
    return std::reduce(saved.begin(), saved.end()) / Accelerator::instance().num_processes();
  });
}

void Trainer::train(int64_t last, const std::function<void()>& after_update) {
  Accelerator& accelerator = Accelerator::instance();
  while (updates < last) {
    for (const at::Tensor& rows : loader) {
      // BatchNorm needs two rows in the global batch.
      if (accelerator.end_of_dataloader() && accelerator.gather_for_metrics(rows).size(0) < 2)
        continue;
      const auto scope = accelerator.accumulate();
      const auto loss = at::mse_loss(model(rows), rows.narrow(1, 0, 6));
      accelerator.backward(loss);
      optimizer.step();
      scheduler.step();
      optimizer.zero_grad();
      own_losses += loss.item<double>();
      if (!accelerator.sync_gradients()) continue;
      ++updates;
      if (after_update) after_update();
      if (updates == last) break;
    }
  }
}

Named Trainer::state() {
  const Accelerator& accelerator = Accelerator::instance();
  Named state{{"updates", torch::tensor(updates)},
              {"rate", torch::tensor(optimizer.param_groups()[0].options().get_lr(), at::kDouble)},
              {"scale", torch::tensor(accelerator.scaler().get_scale())}};
  for (const auto& item : accelerator.get_state_dict(model)) state[item.key()] = item.value();
  for (const auto& item : net->named_parameters()) {
    const auto found = plain_optimizer->state().find(item.value().unsafeGetTensorImpl());
    if (found == plain_optimizer->state().end()) continue;
    const auto fields = detail::fields_of(*found->second);
    if (fields.step != nullptr) state["step of " + item.key()] = torch::tensor(*fields.step);
    for (const auto& [name, tensor] : fields.tensors) {
      if (tensor->defined())
        state[fmt::format("{} of {}", name, item.key())] = whole_state(*tensor, item.value());
    }
  }
  return state;
}

AssertionResult identical(const Named& actual, const Named& expected) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " tensors, not " << expected.size();
  }
  const auto bits = [](const at::Tensor& tensor) {
    return tensor.cpu().contiguous().view(-1).view(at::kByte);
  };
  for (const auto& [name, tensor] : expected) {
    const auto found = actual.find(name);
    if (found == actual.end() || found->second.dtype() != tensor.dtype() ||
        found->second.sizes() != tensor.sizes() || !bits(found->second).equal(bits(tensor))) {
      return ::testing::AssertionFailure() << name << " differs";
    }
  }
  return ::testing::AssertionSuccess();
}

CheckpointTest::CheckpointTest() {
  folder = accelerator->broadcast_object(own_folder_.path().string());
  restart_with();
}

void CheckpointTest::TearDown() {
  if (HasFailure()) return;
  accelerator->wait_for_save();
  accelerator->wait_for_everyone();
}

void CheckpointTest::restart_with(Options options) {
  if (!options.project_dir) options.project_dir = folder;
  restart(std::move(options));
}

void CheckpointTest::on_first_rank(const std::function<void()>& work) {
  accelerator->wait_for_everyone();
  if (rank == 0) work();
  accelerator->wait_for_everyone();
}

std::vector<std::pair<ShardingStrategy, StateDictType>> strategies_and_layouts(
    const std::vector<ShardingStrategy>& strategies, const std::vector<StateDictType>& layouts) {
  std::vector<std::pair<ShardingStrategy, StateDictType>> pairs;
  for (size_t strategy = 0; strategy < strategies.size(); ++strategy) {
    for (size_t layout = 0; layout < layouts.size(); ++layout) {
      if (detail::runs_slow_tests() || layout == strategy % layouts.size())
        pairs.emplace_back(strategies[strategy], layouts[layout]);
    }
  }
  return pairs;
}

void flip_byte(const Path& file, int64_t offset) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(offset).get();
  stream.seekp(offset).put(static_cast<char>(byte ^ (1 << (offset % 8))));
}

std::string listing(const Path& folder) {
  return fmt::to_string(fmt::join(detail::names_in(folder), " "));
}

}  // namespace accel::tests
