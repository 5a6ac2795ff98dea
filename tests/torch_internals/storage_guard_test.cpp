#include <sstream>

#include "support/checks.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/storage_guard.hpp"

namespace accel::tests {
namespace {

using namespace detail;

using GuardEvents = std::vector<std::string>;

// Lends four floats for the length of an operation.
class LendingGuard final : public StorageGuard {
 public:
  LendingGuard() : StorageGuard("the values are elsewhere") {}

  void open(bool writes) override {
    events.emplace_back(writes ? "open to write" : "open");
    point_at(values.data());
  }
  void keep_writes() override { events.emplace_back("keep"); }
  void close(bool /*may_have_written*/) noexcept override {
    ++closings;
    point_at(nullptr);
  }
  void make_plain(const at::Tensor& leaf) override {
    adopt_memory_of(at::full({4}, 7.0F));
    set_intercepted(leaf, false);
  }

  std::array<float, 4> values{1, 2, 3, 4};
  GuardEvents events;
  int closings = 0;
};

std::string libtorch_error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "nothing was thrown";
}

class GuardedStorage : public ::testing::Test {
 protected:
  std::shared_ptr<LendingGuard> guard = std::make_shared<LendingGuard>();
  at::Tensor tensor = guard->make_tensor({2, 2}, {2, 1}, at::kFloat);
};

TEST_F(GuardedStorage, KeepsItsSizeButRefusesRawAccessBeforeAndAfterAnOperation) {
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(tensor.storage().nbytes(), 16U);
    EXPECT_TRUE(contains(libtorch_error_of([&] { tensor.data_ptr(); }), {"are elsewhere"}));
    EXPECT_TRUE(contains(libtorch_error_of([&] { tensor.const_data_ptr(); }), {"are elsewhere"}));
    EXPECT_EQ(tensor.sum().item<float>(), 10);
  }
  std::ostringstream file;
  EXPECT_TRUE(contains(libtorch_error_of([&] { torch::save(tensor, file); }), {"are elsewhere"}));
}

TEST_F(GuardedStorage, OpensForOperationsOnItsViewsAndInListsButNotToMakeAView) {
  const auto column = tensor.t()[1];
  EXPECT_EQ(guard_of(column), guard);
  EXPECT_EQ(guard->events, GuardEvents());
  const auto joined = at::cat({at::zeros({1}), column});
  EXPECT_EQ(numbers_of(joined), (Numbers{0, 2, 4}));
  EXPECT_EQ(guard_of(joined), nullptr);
  EXPECT_EQ(guard->events, GuardEvents{"open"});
  EXPECT_EQ(guard->closings, 1);
}

TEST_F(GuardedStorage, HearsOfWritesAndClosesAfterAnError) {
  tensor[0].neg_();
  EXPECT_EQ(guard->values, (std::array<float, 4>{-1, -2, 3, 4}));
  EXPECT_THROW(tensor.add_(at::ones({3})), c10::Error);
  EXPECT_EQ(guard->events, (GuardEvents{"open to write", "keep", "open to write"}));
  EXPECT_EQ(guard->closings, 2);
}

TEST_F(GuardedStorage, OpensAgainWhenBackwardReadsASavedView) {
  const auto input = at::ones({1, 2}).requires_grad_();
  const auto loss = input.mm(tensor.requires_grad_().t()).sum();
  guard->values = {10, 20, 30, 40};
  loss.backward();
  EXPECT_EQ(numbers_of(input.grad()), (Numbers{40, 60}));
}

TEST_F(GuardedStorage, BecomesPlainTogetherWithItsViews) {
  const auto row = tensor[1];
  make_plain(tensor);
  EXPECT_EQ(guard_of(row), nullptr);
  EXPECT_EQ(*row.const_data_ptr<float>(), 7);
  EXPECT_EQ(guard.use_count(), 1);
  EXPECT_EQ(tensor.resize_({8})[3].item<float>(), 7);
}

TEST_F(GuardedStorage, OwnsItsGuard) {
  const std::weak_ptr<LendingGuard> watched = std::exchange(guard, nullptr);
  tensor.sum();
  EXPECT_FALSE(watched.expired());
  tensor.reset();
  EXPECT_TRUE(watched.expired());
}

TEST(StorageGuard, ThrowsItsMessageUnlessASubclassLendsMemory) {
  const auto tensor = std::make_shared<StorageGuard>("not here")->make_tensor({2}, {1}, at::kFloat);
  EXPECT_TRUE(refuses([&] { tensor.sum(); }, {"not here"}));
}

TEST(RevokedStorage, RefusesAccessThroughEveryView) {
  const auto view = at::ones({4}).narrow(0, 1, 2);
  revoke(view.storage().getWeakStorageImpl(), "the scope has ended");
  EXPECT_TRUE(contains(libtorch_error_of([&] { view.sum(); }), {"the scope has ended"}));
}

}  // namespace
}  // namespace accel::tests
