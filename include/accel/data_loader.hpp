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
  /// A new order for each pass.
  bool shuffle = false;
  /// Drops an epoch's last samples unless they give every rank a full batch.
  bool drop_last = false;
  /// By default an epoch's last samples are spread over the ranks, and a rank that gets none has a
  /// batch of 0 rows. With `true` such a rank repeats others' samples, which count for nothing.
  /// With `false` its loop ends one batch sooner.
  std::optional<bool> even_batches{};
  /// Divides each batch among the ranks, so the global batch does not grow with their number.
  bool split_batches = false;
  /// Only rank 0 reads the data, and sends the others their batches. It is the default for streams.
  /// With `false` each rank reads its own copy of a stream, and all copies must yield the same.
  std::optional<bool> dispatch_batches{};
  /// Each rank's dataset or stream holds only that rank's samples, and is not divided again.
  bool pre_sharded = false;
  /// Threads that build batches ahead. They call the dataset's `get` and the collate function at
  /// the same time; a stream is read by one thread at a time. With 0 the loop's own thread does it.
  int64_t num_workers = 0;
  /// Batches built ahead per worker.
  int64_t prefetch_factor = 2;
  /// By default rank 0's seed (from `set_seed` or `torch::manual_seed`) at the time of `prepare`,
  /// changed if another prepared loader shuffles with it.
  std::optional<uint64_t> seed{};
  /// Chooses the order, and the batches' sizes, in place of `shuffle`. It lists the samples of all
  /// ranks, and only rank 0's is used, unless `pre_sharded` is set.
  std::shared_ptr<torch::data::samplers::Sampler<>> sampler{};
  /// Ends each epoch after this many batches on each rank. The next epoch goes on from there, and
  /// data that run out start over in a new order.
  std::optional<int64_t> steps_per_epoch{};
};

namespace detail {

class Loader;
class Pass;

/// What a `DataLoader` offers whatever its batches are.
class LoaderHandle {
 public:
  /// The number of passes that have run to their end.
  [[nodiscard]] int64_t epoch() const;
  /// Chooses the epoch, and so the order, of the next pass.
  void set_epoch(int64_t epoch) const;
  /// This rank's batches in a whole pass. Throws if the data's length is unknown.
  [[nodiscard]] int64_t size() const;
  /// How many leading rows of the current batch are samples; the rest is padding. Throws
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

/// Batches from one of:
///  - a LibTorch dataset, or any class with `get(size_t)` and `size()`. If it also has
///    `get(size_t, at::Generator&)`, that is called. Once the loader is prepared, a sample's random
///    numbers depend only on the loader's seed, the epoch and the sample's place in the order;
///  - tensors with a row per sample, alone or in an Example, tuple, vector or map;
///  - a stream: a class with `std::optional<Sample> next()`, or a LibTorch `StreamDataset` or
///    `StatefulDataset`. It may have `reset()` or `reset(const StreamContext&)` to start over, and
///    state as for `register_for_checkpointing`, which the loader copies once per batch.
///
/// It takes the dataset by value or by `shared_ptr`. Copies of a loader share everything. Once
/// prepared, it yields this rank's batches, on the accelerator's device, and all ranks must loop
/// over it together. After a pass that was left early, the next starts over in a new order.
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
    /// If a dataset throws on some rank, this throws an `Error` on all, with the sample's index. On
    /// that rank, the dataset's exception is nested in it.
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
