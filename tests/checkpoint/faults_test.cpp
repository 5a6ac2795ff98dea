// Every file operation of a save fails once, and a checkpoint is damaged all over.
#include <fstream>

#include "support/faulty_disk.hpp"
#include "support/trainer.hpp"

namespace accel::tests {
namespace {

class Faults : public CheckpointTest {
 protected:
  void start(StateDictType layout) {
    restart_with({.total_limit = 1, .state_dict_type = layout});
    net = torch::nn::Linear(2, 2);
    sgd = make_sgd(net->parameters());
    handles.emplace(accelerator->prepare(net, *sgd));
    accelerator->backward(net(torch::ones({2})).sum());
    std::get<1>(*handles).step();
  }

  void set(int version) {
    for (const auto& weight : net->parameters()) weight.detach().fill_(version);
  }
  /// Negative if weights of two versions are mixed.
  int version() {
    return net->weight.eq(net->bias[0]).all().item<bool>() ? net->bias[0].item<int>() : -1;
  }

  /// Returns how many changes a save makes.
  int64_t fail_each_change(Fault fault, const std::function<void()>& save,
                           const std::function<void()>& load) {
    for (int64_t first = 0;; ++first) {
      SCOPED_TRACE(fmt::format("fault {} at change {}", static_cast<int>(fault), first));
      set(1);
      save();  // Over what the last fault left.
      set(2);
      bool has_returned = true;
      bool has_struck = false;
      {
        FaultyDisk disk(fault, first);
        errors_of([&] { has_returned = !refuses(save, {}); });
        disk.lose_unsynced();
        has_struck = disk.has_struck();
      }
      set(0);
      load();
      EXPECT_TRUE(version() == 2 || (version() == 1 && !has_returned)) << version();
      if (!has_struck || HasFailure()) return first;
    }
  }

  torch::nn::Linear net{nullptr};
  std::unique_ptr<torch::optim::Optimizer> sgd;
  std::optional<std::tuple<PreparedModel<torch::nn::Linear>, PreparedOptimizer>> handles;
};

constexpr auto all_faults = {Fault::Error, Fault::FullDisk, Fault::LostData, Fault::LostNames};
constexpr auto layouts = {StateDictType::FULL_STATE_DICT, StateDictType::SHARDED_STATE_DICT};

TEST_F(Faults, AtAnyChangeOfANumberedSaveLeaveAWholeCheckpoint) {
  for (const auto layout : layouts) {
    start(layout);
    accelerator->resume();
    for (const Fault fault : all_faults) {
      const bool is_paired = static_cast<int>(fault) % 2 == (layout == *layouts.begin() ? 1 : 0);
      if (!is_paired && !detail::runs_slow_tests()) continue;
      EXPECT_GT(fail_each_change(
                    fault, [&] { accelerator->save_state(); }, [&] { accelerator->load_state(); }),
                40);
    }
  }
  const std::string last = accelerator->save_state().filename();
  EXPECT_EQ(listing(folder / "checkpoints"), last);
}

TEST_F(Faults, AtAnyChangeOfASaveInPlaceLeaveTheOldOrTheNewState) {
  std::ofstream(folder / "mine.txt") << "keep";
  start(StateDictType::FULL_STATE_DICT);
  // The weights' file changes its name, so that the commit also has one to remove.
  const auto save = [&] {
    accelerator->save_state(folder, {.safe_serialization = version() == 1});
  };
  for (const Fault fault : all_faults) {
    EXPECT_GT(fail_each_change(fault, save, [&] { accelerator->load_state(folder); }), 40);
  }
  EXPECT_EQ(listing(folder),
            "accel_manifest.json accel_state.bin mine.txt optimizer.bin pytorch_model.bin "
            "random_states_0.pkl");
}

TEST_F(Faults, AtAnyChangeOfAnExportLeaveTheOldOrTheNewWeights) {
  start(StateDictType::FULL_STATE_DICT);
  const auto save = [&] {
    accelerator->save_model(net, folder, {.max_shard_size = version() == 1 ? 100 : 1});
  };
  for (const Fault fault : all_faults) {
    EXPECT_GT(fail_each_change(fault, save, [&] { load_checkpoint_in_model(net, folder); }), 15);
  }
}

TEST_F(Faults, AFlippedByteOrATruncationAnywhereIsCaughtBeforeAnythingChanges) {
  const int64_t stride = detail::runs_slow_tests() ? 1 : 23;
  for (const auto layout : layouts) {
    start(layout);
    const Path saved = accelerator->save_state();
    const auto load = [&] { accelerator->load_state(saved); };
    set(7);
    for (const std::string& name : detail::names_in(saved)) {
      const std::string bytes = read_file(saved / name);
      for (int64_t offset = 0; offset < std::ssize(bytes); offset += stride) {
        flip_byte(saved / name, offset);
        ASSERT_TRUE(refuses(load, {name})) << "byte " << offset;
        flip_byte(saved / name, offset);
      }
      for (int64_t size = std::ssize(bytes) + 1; size >= 0;
           size -= size == std::ssize(bytes) + 1 ? 2 : stride) {
        resize_file(saved / name, size);
        ASSERT_TRUE(refuses(load, {name})) << size << " bytes";
      }
      remove(saved / name);
      ASSERT_TRUE(refuses(load, {name}));
      std::ofstream(saved / name, std::ios::binary) << bytes;
    }
    EXPECT_EQ(version(), 7);
    load();
    EXPECT_NE(version(), 7);
  }
}

}  // namespace
}  // namespace accel::tests
