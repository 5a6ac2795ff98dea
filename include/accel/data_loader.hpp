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
  /// A new order each epoch, which depends only on `seed` and the epoch.
  bool shuffle = false;
  /// Drops an epoch's last round unless every rank gets a full batch.
  bool drop_last = false;
  /// Fills up the last round with the epoch's first samples, so that all batches have one size.
  /// `real_rows()` and `gather_for_metrics()` know which rows are such padding.
  bool even_batches = true;
  /// Divides each batch among the ranks, so the global batch does not grow with their number.
  bool split_batches = false;
  /// Only rank 0 reads the data, and sends the others their batches.
  bool dispatch_batches = false;
  /// Each rank's dataset already holds only that rank's samples, and is not divided again.
  bool pre_sharded = false;
  /// Threads that build batches ahead. They call the dataset's `get` and the collate function at
  /// the same time; a stream is read by one thread at a time. With 0 the loop's own thread does it.
  int64_t num_workers = 0;
  /// Batches built ahead per worker.
  int64_t prefetch_factor = 2;
  /// By default rank 0's seed (from `set_seed` or `torch::manual_seed`) at the time of `prepare`.
  std::optional<uint64_t> seed{};
  /// Chooses the order, and the batches' sizes, in place of `shuffle`. It lists the samples of all
  /// ranks, and only rank 0's is used, unless `pre_sharded` is set.
  std::shared_ptr<torch::data::samplers::Sampler<>> sampler{};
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
  /// This rank's batches in a whole pass. Throws for a stream of unknown length.
  [[nodiscard]] int64_t size() const;
  /// How many leading rows of the current batch are real; the rest is padding. Throws outside a
  /// pass.
  [[nodiscard]] int64_t real_rows() const;

 protected:
  LoaderHandle(Source source, DataLoaderOptions options);
  [[nodiscard]] std::shared_ptr<Pass> start_pass() const;
  /// Null at the end of the pass.
  static Erased next_batch(Pass& pass);

 private:
  friend const std::shared_ptr<Loader>& loader_of(const LoaderHandle& handle) {
    return handle.loader_;
  }

  std::shared_ptr<Loader> loader_;
};

}  // namespace detail

/// Batches from one of:
///  - a LibTorch dataset, or any class with `get(size_t)` and `size()`. If it also has
///    `get(size_t, at::Generator&)`, that is called, with a generator that depends only on the
///    seed, the epoch and the sample's place in the order;
///  - tensors with a row per sample, alone or in an Example, tuple, vector or map;
///  - a stream: a class with `std::optional<Sample> next()` and, to start over, `reset()`; or a
///    LibTorch `StreamDataset` or `StatefulDataset`.
///
/// It takes the dataset by value or by `shared_ptr`. Copies of a loader share everything. Once
/// prepared, it yields this rank's batches, on the accelerator's device, and all ranks must loop
/// over it together. A pass left early starts over next time.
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
    Batch* operator->() const { return static_cast<Batch*>(batch_.get()); }
    /// Rethrows what the dataset threw while this batch was made.
    Iterator& operator++() {
      const detail::AtCallSite here(site_);
      batch_.reset();
      batch_ = next_batch(*pass_);
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return batch_ == nullptr; }

   private:
    friend DataLoader;
    Iterator(std::shared_ptr<detail::Pass> pass, detail::CallSite site)
        : pass_(std::move(pass)), site_(site) {
      ++*this;
    }

    std::shared_ptr<detail::Pass> pass_;
    detail::CallSite site_;
    detail::Erased batch_;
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
