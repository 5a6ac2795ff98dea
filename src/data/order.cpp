#include "data/order.hpp"

#include <ATen/ops/randperm.h>
#include <torch/data/samplers/distributed.h>

#include "base/report.hpp"
#include "torch_internals/generators.hpp"

namespace accel::detail {
namespace {

using torch::data::samplers::DistributedSampler;

Order sample(const DataLoaderOptions& options, std::optional<size_t> dataset_size, uint64_t seed,
             int64_t epoch) {
  // LibTorch's samplers draw on the global generator.
  const ScopedGlobalSeed scope(seed + epoch);
  auto& sampler = *options.sampler;
  if (auto* distributed = dynamic_cast<DistributedSampler<>*>(&sampler))
    distributed->set_epoch(epoch);
  sampler.reset(std::nullopt);

  Order order;
  bool regular = true;  // All batches are full, except perhaps the last.
  while (const auto batch = sampler.next(options.batch_size)) {
    if (batch->empty()) break;
    regular = regular && order.samples % options.batch_size == 0 &&
              std::ssize(*batch) <= options.batch_size;
    for (const size_t index : *batch) {
      if (dataset_size && index >= *dataset_size) {
        fail("the sampler chose index {}, but the dataset has {} samples", index, *dataset_size);
      }
      order.indices.push_back(index);
    }
    order.samples = std::ssize(order.indices);
    order.batch_ends.push_back(order.samples);
  }
  if (regular) order.batch_ends.clear();
  if (!regular && options.split_batches) {
    fail("split_batches needs batches of one size, but the sampler made others than {}",
         options.batch_size);
  }
  return order;
}

}  // namespace

Order make_order(const DataLoaderOptions& options, std::optional<size_t> dataset_size,
                 uint64_t seed, int64_t epoch) {
  if (options.sampler) return sample(options, dataset_size, seed, epoch);
  if (!dataset_size) fail("the dataset's size() is unknown. Give the DataLoader a sampler.");
  Order order{.samples = static_cast<int64_t>(*dataset_size)};
  if (options.shuffle) {
    const auto indices = at::randperm(order.samples, make_generator(seed + epoch), at::kLong);
    order.indices.assign(indices.data_ptr<int64_t>(), indices.data_ptr<int64_t>() + order.samples);
  }
  return order;
}

bool divides_among_ranks(const torch::data::samplers::Sampler<>& sampler) {
  return dynamic_cast<const DistributedSampler<>*>(&sampler) != nullptr;
}

}  // namespace accel::detail
