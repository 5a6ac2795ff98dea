#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <mutex>
#include <set>
#include <thread>

#include "support/checks.hpp"
#include "torch_internals/allocator.hpp"
#include "torch_internals/cpu_loops.hpp"
#include "torch_internals/lazy_copy.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using namespace detail;

TEST(Tensors, PlacedInMemoryHaveTheirOwnStorageAndTheModelsStrides) {
  const auto memory = at::arange(100, at::kFloat);
  const auto placed = place_in(memory.slice(0, 10), at::empty({3, 2}).t());
  EXPECT_EQ(numbers_of(placed), (Numbers{10, 12, 14, 11, 13, 15}));
  EXPECT_EQ(placed.storage().nbytes(), placed.nbytes());
  EXPECT_FALSE(is_referenced_elsewhere(placed));

  const auto view = placed[1];
  EXPECT_TRUE(is_referenced_elsewhere(placed));
  move_to_own_memory(placed);
  memory.zero_();
  EXPECT_EQ(numbers_of(view), (Numbers{11, 13, 15}));
}

TEST(Tensors, AreWrittenUntrackedWithoutAutogradNoticing) {
  const auto weight = at::zeros({2}).requires_grad_();
  const int64_t before = detail::version(weight);
  untracked(weight).fill_(3);
  EXPECT_EQ(numbers_of(weight), (Numbers{3, 3}));
  EXPECT_EQ(detail::version(weight), before);
  bump_version(weight);
  EXPECT_EQ(detail::version(weight), before + 1);
}

TEST(CpuLoops, VisitEachElementOnceOnSeveralThreads) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  std::vector<uint8_t> visits(3'000'000);
  for_each_range({.begin = 5, .end = std::ssize(visits)}, [&](Range part) {
    for (int64_t index = part.begin; index < part.end; ++index) ++visits[index];
  });
  at::set_num_threads(threads);
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits) - 5);
  EXPECT_EQ(visits[4], 0);
}

TEST(CpuLoops, GetLibTorchsThreads) {
  const int threads = at::get_num_threads();
  at::set_num_threads(2);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  for_each_range({.end = 1 << 20}, [&](Range /*part*/) {
    const std::scoped_lock lock(mutex);
    seen.insert(std::this_thread::get_id());
  });
  at::set_num_threads(threads);
  EXPECT_EQ(seen.size(), 2U);
}

TEST(CpuLoops, CopyElementsInMemoryOrderAndResolveANegativeView) {
  const auto source = at::arange(6, at::kFloat).view({2, 3}).t();
  const auto target = at::zeros_like(source);
  copy_elements(target, source, {.begin = 1, .end = 3});
  copy_elements(target, source._neg_view(), {.begin = 4, .end = 5});
  EXPECT_EQ(numbers_of(target.t()), (Numbers{0, 1, 2, 0, -4, 0}));
}

bool is_from_default_allocator(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
}

TEST(AligningAllocator, ServesOnlyLargeTensorsOfItsThreadWhileAScopeLives) {
  const auto large = [] { return at::ones({1 << 16}); };
  at::Tensor survivor;
  {
    const ReuseFreedMemory scope;
    survivor = large();
    EXPECT_FALSE(is_from_default_allocator(survivor));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(survivor.data_ptr()) % c10::gAlignment, 0U);
    EXPECT_TRUE(is_from_default_allocator(at::ones({8})));
    std::thread([&] { EXPECT_TRUE(is_from_default_allocator(large())); }).join();
  }
  EXPECT_TRUE(is_from_default_allocator(large()));
  EXPECT_EQ(survivor.add(1).sum().item<int64_t>(), 2 << 16);
}

TEST(AligningAllocator, FreesBothKindsOfBlockByAddress) {
  const ReuseFreedMemory scope;
  c10::Allocator& allocator = *c10::GetCPUAllocator();
  ASSERT_NE(&allocator, c10::GetDefaultCPUAllocator());
  for (const size_t bytes : {size_t{64}, size_t{1} << 20}) {
    EXPECT_NO_THROW(allocator.raw_deallocate(allocator.raw_allocate(bytes)));
  }
}

TEST(LazyCopy, SharesMemoryUntilAWriteOrOwnMemory) {
  const auto original = at::zeros({4});
  const auto written = lazy_copy(original);
  const auto owning = lazy_copy(original);
  EXPECT_EQ(written.const_data_ptr(), original.const_data_ptr());
  written.add_(1);
  own_memory(owning);
  EXPECT_NE(owning.const_data_ptr(), original.const_data_ptr());
  EXPECT_EQ(numbers_of(original), (Numbers{0, 0, 0, 0}));
}

TEST(LazyCopy, CopiesBorrowedMemoryAtOnce) {
  float value = 1;
  const auto copy = lazy_copy(at::from_blob(&value, {1}));
  value = 2;
  EXPECT_EQ(copy.item<float>(), 1);
}

}  // namespace
}  // namespace accel::tests
