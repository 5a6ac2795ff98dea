#include "weights/layout.hpp"

#include <random>

#include "support/checks.hpp"

namespace accel::tests {
namespace {

// A matrix whose elements are their own places in memory, with a drawn cut, stages and sharding.
std::pair<at::Tensor, detail::Layout> draw_layout(std::mt19937& random, const Mesh& mesh) {
  const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
  detail::Cut cut{.dim = up_to(2) - 1};
  int64_t length = 0;
  for (int64_t part = up_to(3); part > 0; --part)
    length += cut.parts.emplace_back(up_to(3) * mesh.size(Axis::Tensor));
  const int64_t width = up_to(4);
  const at::Tensor whole = at::arange(length * width).view({length, width}).transpose(0, cut.dim);
  detail::Layout layout(whole, mesh);
  if (up_to(3) > 1) layout.cut = cut;
  if (up_to(2) == 1) layout.stages = {static_cast<int>(up_to(mesh.size(Axis::Pipeline))) - 1};
  layout.is_sharded = up_to(2) == 1;
  return {whole, layout};
}

TEST(Layouts, CountEachElementOnceAndAgreeWithTheirSlices) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::array<int, 5> sizes{};
    for (int& size : sizes) size = 1 + static_cast<int>(random() % 3);
    const int ranks = sizes[0] * sizes[1] * sizes[2] * sizes[3] * sizes[4];
    const auto [whole, common] = draw_layout(random, detail::make_mesh(sizes, 0, ranks));

    Numbers counted;
    for (int rank = 0; rank < ranks; ++rank) {
      detail::Layout layout = common;
      layout.mesh = detail::make_mesh(sizes, rank, ranks);
      layout.is_sharded = layout.is_sharded && layout.is_here();
      Numbers own;
      for (const detail::Range run : layout.runs(layout.local_elements())) {
        for (int64_t element = run.begin; element < run.end; ++element) own.push_back(element);
      }
      ASSERT_EQ(own, numbers_of(layout.shard_of(layout.slice_of(whole))));
      if (layout.is_first_copy()) counted.insert(counted.end(), own.begin(), own.end());
    }
    std::ranges::sort(counted);
    ASSERT_EQ(counted, count_to(whole.numel()));
  }
}

}  // namespace
}  // namespace accel::tests
