#include "drawn/data/sources.hpp"

#include <ATen/CPUGeneratorImpl.h>

namespace accel::tests::drawn {
namespace {

constexpr int64_t beyond_any_program = 3000;

class DrawnSampler final : public torch::data::samplers::Sampler<> {
 public:
  DrawnSampler(const DataPlan& data, int64_t size) : data_(data), size_(size) {}

  void reset(std::optional<size_t> /*new_size*/) override {
    place_ = 0;
    if (data_.counts_resets) ++turn_;
  }

  std::optional<std::vector<size_t>> next(size_t batch_size) override {
    const size_t count = data_.chooses_sizes ? chosen_size(place_) : batch_size;
    std::vector<size_t> indices;
    while (indices.size() < count && (data_.is_endless || place_ < size_))
      indices.push_back((turn_ + place_++) % size_);
    return indices.empty() ? std::nullopt : std::optional(indices);
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    if (data_.has_state) archive.write("state", at::tensor({place_, turn_}), /*is_buffer=*/true);
  }

  void load(torch::serialize::InputArchive& archive) override {
    at::Tensor state;
    archive.read("state", state, /*is_buffer=*/true);
    place_ = state[0].item<int64_t>();
    turn_ = state[1].item<int64_t>();
  }

 private:
  DataPlan data_;
  int64_t size_;
  int64_t place_ = 0;
  int64_t turn_ = 0;
};

}  // namespace

Samples list_samples(const DataPlan& data, int64_t part, int64_t parts, int64_t turn) {
  const bool wraps = data.source == SourceKind::Sampler;
  Samples samples;
  for (int64_t place = 0; place < (data.is_endless ? beyond_any_program : data.length); ++place) {
    const int64_t owner = place % 5 < data.crowding ? data.crowded_part : place;
    if (owner % parts == part) samples.push_back(wraps ? place % data.length : place);
  }
  if (!samples.empty()) std::ranges::rotate(samples, samples.begin() + turn % std::ssize(samples));
  return samples;
}

int64_t chosen_size(int64_t place) { return 1 + (((place * place) + 2) % 7); }

Samples shuffled(const Samples& samples, uint64_t seed) {
  const at::Tensor order =
      at::randperm(std::ssize(samples), at::detail::createCPUGenerator(seed), at::kLong);
  Samples result;
  for (const int64_t index : std::span(order.const_data_ptr<int64_t>(), samples.size()))
    result.push_back(samples[index]);
  return result;
}

at::Tensor data_loss(const Objects& objects, DataLoss loss, const at::Tensor& samples,
                     const Forward& gather) {
  const at::Tensor prediction = objects.predict(samples);
  if (loss == DataLoss::Mean) return objects.loss(prediction, samples).at(0);
  using torch::nn::functional::cross_entropy;
  if (loss == DataLoss::CrossEntropy) return cross_entropy(prediction, samples % 3);
  const at::Tensor queries = gather(prediction);
  if (loss == DataLoss::GatheredPrototype)
    return cross_entropy(prediction * queries.mean(0), samples % 3);
  if (loss == DataLoss::GatheredTwice)
    return cross_entropy(objects.call_net(queries / 8), gather(samples) % 3);
  const at::Tensor keys = gather(objects.inputs(samples));
  if (loss == DataLoss::GatheredSpread) return (queries - queries.mean(0) - keys).square().mean();
  return cross_entropy(queries.matmul(keys.t()), at::arange(queries.size(0)));
}

std::shared_ptr<torch::data::samplers::Sampler<>> make_drawn_sampler(const DataPlan& data,
                                                                     int64_t size) {
  if (data.shuffles) return std::make_shared<torch::data::samplers::RandomSampler>(size);
  return std::make_shared<DrawnSampler>(data, size);
}

}  // namespace accel::tests::drawn
