// The data and losses of a drawn data program. The oracle lists the samples that these streams and
// samplers yield.
#pragma once

#include <accel/data_loader.hpp>

#include "drawn/data/program.hpp"
#include "drawn/objects.hpp"

namespace accel::tests::drawn {

using Samples = std::vector<int64_t>;

/// One part's samples, before any shuffle. Each `turn` starts at another one. Endless data are
/// merely longer than any program reads.
Samples list_samples(const DataPlan& data, int64_t part, int64_t parts, int64_t turn);
/// Of a sampler that chooses, for the batch that starts at `place`.
int64_t chosen_size(int64_t place);
Samples shuffled(const Samples& samples, uint64_t seed);

/// `gather` joins the ranks' rows.
at::Tensor data_loss(const Objects& objects, DataLoss loss, const at::Tensor& samples,
                     const Forward& gather);

struct ListedDataset {
  [[nodiscard]] at::Tensor get(size_t index) const { return at::tensor(samples.at(index))[0]; }
  [[nodiscard]] size_t size() const { return samples.size(); }

  Samples samples;
};

/// Over a dataset of `size` samples.
std::shared_ptr<torch::data::samplers::Sampler<>> make_drawn_sampler(const DataPlan& data,
                                                                     int64_t size);

template <StreamReset Reset, bool HasState>
class ListedStream {
 public:
  /// A context overrides the part.
  ListedStream(const DataPlan& data, int64_t part, int64_t parts)
      : data_(data), part_(part), parts_(parts) {
    if (Reset == StreamReset::None) list();
  }

  std::optional<at::Tensor> next() {
    if (place_ < std::ssize(samples_)) return at::tensor(samples_[place_++])[0];
    if (Reset == StreamReset::None && data_.repeats) place_ = 0;
    return std::nullopt;
  }

  void reset()
    requires(Reset == StreamReset::Plain)
  {
    if (data_.counts_resets) ++turn_;
    place_ = 0;
    list();
  }

  void reset(const StreamContext& context)
    requires(Reset == StreamReset::WithContext)
  {
    samples_ = list_samples(data_, context.rank, context.ranks, context.epoch);
    if (data_.shuffles) samples_ = shuffled(samples_, context.seed);
    place_ = 0;
  }

  [[nodiscard]] StateDict state_dict() const
    requires HasState
  {
    return {{"place", place_}, {"turn", turn_}};
  }

  void load_state_dict(const StateDict& state)
    requires HasState
  {
    place_ = state.at("place").toInt();
    turn_ = state.at("turn").toInt();
    if (Reset != StreamReset::WithContext) list();
  }

 private:
  void list() { samples_ = list_samples(data_, part_, parts_, turn_); }

  DataPlan data_;
  int64_t part_;
  int64_t parts_;
  Samples samples_;
  int64_t place_ = 0;
  int64_t turn_ = 0;
};

}  // namespace accel::tests::drawn
