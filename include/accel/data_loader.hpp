#pragma once

#include <accel/detail/call_site.hpp>
#include <accel/detail/source.hpp>

#include <torch/data/samplers/base.h>

#include <iterator>
#include <memory>
#include <optional>

namespace accel {

struct DataLoaderOptions {
  /// Samples per rank, or over all ranks with `split_batches`.
  int64_t batch_size = 1;
  /// Whether each pass over the data has a new random order.
  bool shuffle = false;
  /// Drops an epoch's last samples unless they give every rank a full batch.
  bool drop_last = false;
  /// What happens when an epoch's last samples do not give every rank a full batch. By default they
  /// are spread over the ranks, and a rank that gets none has a batch of 0 rows. With `true` such a
  /// rank repeats other ranks' samples, as padding that gradients and metrics ignore. With `false`
  /// its loop ends one batch sooner.
  std::optional<bool> even_batches{};
  /// Splits each batch across the ranks, so the global batch size stays `batch_size`.
  bool split_batches = false;
  /// If true, only rank 0 reads the data, and sends the other ranks their batches. That is the
  /// default for streams. If false, each rank reads its own copy of a stream, and all copies must
  /// yield the same samples.
  std::optional<bool> dispatch_batches{};
  /// Set it if each rank's dataset or stream holds only that rank's samples. It is not split again.
  bool pre_sharded = false;
  /// Threads that build batches ahead of the loop. They call the dataset's `get` and the collate
  /// function concurrently, but only one reads a stream at a time. With 0, the loop's own thread
  /// builds each batch.
  int64_t num_workers = 0;
  /// Batches built ahead per worker.
  int64_t prefetch_factor = 2;
  /// The seed for shuffling. By default it is rank 0's seed (from `set_seed` or
  /// `torch::manual_seed`) at the time of `prepare`, altered if another prepared loader already
  /// shuffles with that seed.
  std::optional<uint64_t> seed{};
  /// Chooses the order of the samples and the size of each batch, in place of `shuffle`. Unless
  /// `pre_sharded` is set, only rank 0's sampler is used, and it lists the samples of all ranks.
  std::shared_ptr<torch::data::samplers::Sampler<>> sampler{};
  /// Ends each epoch after this many batches on each rank. The next epoch continues from there.
  /// When the data run out, they start over in a new order.
  std::optional<int64_t> steps_per_epoch{};
};

namespace detail {

class Loader;
class Pass;

/// The members of `DataLoader` that do not depend on the batch type. A *pass* is one loop over it.
class LoaderHandle {
 public:
  /// The number of passes that have run to their end.
  [[nodiscard]] int64_t epoch() const;
  /// Sets the epoch of the next pass, which determines its order.
  void set_epoch(int64_t epoch) const;
  /// The number of this rank's batches in a whole pass. Throws if the data's length is unknown.
  [[nodiscard]] int64_t size() const;
  /// The number of real samples in the current batch. Any rows after them are padding. Throws
  /// outside a pass.
  [[nodiscard]] int64_t real_rows() const;

 protected:
  LoaderHandle(Source source, DataLoaderOptions options);
  [[nodiscard]] std::shared_ptr<Pass> start_pass() const;
  static void advance(Pass& pass);
  static bool has_ended(Pass& pass);
  static void* batch_of(Pass& pass);

 private:
  friend const std::shared_ptr<Loader>& loader_of(const LoaderHandle& handle) {
    return handle.loader_;
  }

  std::shared_ptr<Loader> loader_;
};

}  // namespace detail

/// Yields batches from one of these sources:
///  - a LibTorch dataset, or any class with `get(size_t)` and `size()`. If it also has
///    `get(size_t, at::Generator&)`, that is called. Once the loader is prepared, a sample's random
///    numbers depend only on the loader's seed, the epoch and the sample's place in the order;
///  - tensors with a row per sample, alone or in an Example, tuple, vector or map;
///  - a stream: a class with `std::optional<Sample> next()`, or a LibTorch `StreamDataset` or
///    `StatefulDataset`. It may have `reset()` or `reset(const StreamContext&)` to start over. To
///    resume quickly it may have `state_dict()` and `load_state_dict()`, or LibTorch's `save()` and
///    `load()`. The loader copies that state once per batch.
///
/// The loader takes the dataset by value or by `shared_ptr`. Copies of a loader share all state.
/// Once prepared, it yields this rank's batches, on the accelerator's device, and all ranks must
/// loop over it together. After a loop that was left early, the next starts over in a new order.
template <typename Batch>
class DataLoader : public detail::LoaderHandle {
 public:
  /// `collate` turns a `std::vector` of samples into a batch. By default tensors and numbers are
  /// stacked, also within Examples, tuples, maps and vectors.
  template <typename Data, typename Collate = detail::DefaultCollate>
  DataLoader(Data data, DataLoaderOptions options, Collate collate = {})
      : LoaderHandle(detail::make_source(std::move(data), std::move(collate)), std::move(options)) {
    static_assert(std::same_as<Batch, detail::BatchOf<Data, Collate>>,
                  "this dataset and collate function give another type of batch");
  }

  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() const { return *operator->(); }
    Batch* operator->() const { return static_cast<Batch*>(batch_of(*pass_)); }
    /// If the dataset throws on one rank, all ranks throw an `Error` with the sample's index. On
    /// the rank that failed, the dataset's exception is nested in that `Error`.
    Iterator& operator++() {
      const detail::AtCallSite here(site_);
      advance(*pass_);
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const {
      const detail::AtCallSite here(site_);
      return has_ended(*pass_);
    }

   private:
    friend DataLoader;
    Iterator(std::shared_ptr<detail::Pass> pass, detail::CallSite site)
        : pass_(std::move(pass)), site_(site) {}

    std::shared_ptr<detail::Pass> pass_;
    detail::CallSite site_;
  };

  /// Starts a pass, and ends any earlier one over this loader.
  [[nodiscard]] Iterator begin(detail::CallSite site = detail::CallSite::current()) const {
    const detail::AtCallSite here(site);
    return Iterator(start_pass(), site);
  }
  [[nodiscard]] std::default_sentinel_t end() const { return {}; }
};

template <typename Data, typename Collate = detail::DefaultCollate>
DataLoader(Data, DataLoaderOptions, Collate = {}) -> DataLoader<detail::BatchOf<Data, Collate>>;

}  // namespace accel
