#include "data/loader.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/report.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/profiler.hpp"

namespace accel::detail {
namespace {

void validate(const DataLoaderOptions& options, bool is_stream) {
  const auto require_at_least = [](std::string_view name, int64_t value, int64_t least) {
    if (value < least)
      fail("the DataLoader's {} is {}, but must be {} or more", name, value, least);
  };
  require_at_least("batch_size", options.batch_size, 1);
  require_at_least("num_workers", options.num_workers, 0);
  require_at_least("prefetch_factor", options.prefetch_factor, 1);
  if (is_stream && (options.shuffle || options.sampler)) {
    fail(
        "a stream has no random access, so its DataLoader takes neither shuffle nor a sampler. "
        "Shuffle inside the stream.");
  }
  if (options.shuffle && options.sampler) {
    fail("a DataLoader takes shuffle or a sampler, not both: the sampler decides the order");
  }
  if (options.pre_sharded && options.dispatch_batches) {
    fail(
        "a DataLoader takes pre_sharded or dispatch_batches, not both: either each rank reads its "
        "own data, or rank 0 reads all of it");
  }
  if (options.pre_sharded && options.split_batches && options.sampler) {
    fail(
        "a pre-sharded DataLoader with a sampler cannot split_batches. Give the batch_size per "
        "rank.");
  }
}

}  // namespace

Loader::Loader(Source source, DataLoaderOptions options)
    : source_(std::move(source)),
      options_(std::move(options)),
      seed_(options_.seed.value_or(global_seed())) {
  validate(options_, is_stream());
  if (options_.dispatch_batches && source_.encode == nullptr) {
    fail(
        "dispatch_batches cannot send this type of batch. Collate into tensors, numbers and "
        "strings, in vectors, maps, tuples or Examples.");
  }
}

bool Loader::dispatches() const { return options_.dispatch_batches && context_.ranks->size() > 1; }
bool Loader::is_pre_sharded() const { return options_.pre_sharded && context_.ranks->size() > 1; }

void Loader::prepare(LoaderContext context) {
  if (context.passes == context_.passes) return;
  Communicator& ranks = *context.ranks;
  const bool same_data = !options_.pre_sharded && !options_.dispatch_batches;
  const auto samples = same_data ? source_.size() : std::nullopt;
  ranks.require_same(
      fmt::format("prepare(DataLoader), samples={} batch_size={} shuffle={} drop_last={} "
                  "even_batches={} split_batches={} dispatch_batches={} pre_sharded={} sampler={}",
                  samples ? std::to_string(*samples) : "any", options_.batch_size, options_.shuffle,
                  options_.drop_last, options_.even_batches, options_.split_batches,
                  options_.dispatch_batches, options_.pre_sharded, options_.sampler != nullptr),
      "Give all ranks the same data and options, or set pre_sharded if each has its own data.");
  if (options_.split_batches && options_.batch_size % ranks.size() != 0) {
    fail("split_batches cannot divide a batch_size of {} among {} ranks. Use a multiple of {}.",
         options_.batch_size, ranks.size(), ranks.size());
  }
  if (options_.sampler && !options_.pre_sharded && divides_among_ranks(*options_.sampler)) {
    fail(
        "a DistributedSampler already picks one rank's samples, and the DataLoader would divide "
        "them again. Set pre_sharded, or use shuffle in place of the sampler.");
  }
  seed_ = decode<uint64_t>(ranks.broadcast_bytes(encode(options_.seed.value_or(global_seed())), 0));
  context.readers_alike->require_same("prepare(DataLoader)");
  seed_ = decode<uint64_t>(context.readers_alike->broadcast_bytes(encode(seed_), 0));
  options_.batch_size = options_.batch_size / context_.joined_batches * context.joined_batches;
  context_ = std::move(context);
  number_ = context_.passes->make_number();
  agree_on_size();
}

uint64_t Loader::own_seed() const {
  return is_pre_sharded() ? mix_seed(seed_, context_.ranks->rank()) : seed_;
}

Order Loader::own_order() const {
  if (is_stream() || !reads_data()) return {};
  return make_order(options_, source_.size(), own_seed(), epoch_);
}

BatchPlan Loader::plan_for(const Order& order) const {
  const int ranks = context_.ranks->size();
  Tail tail = options_.even_batches && ranks > 1 ? Tail::Pad : Tail::Keep;
  if (options_.drop_last) tail = Tail::Drop;
  return {.samples = order.samples,
          .ranks = is_pre_sharded() ? 1 : ranks,
          .batch_size = options_.batch_size / (options_.split_batches ? ranks : 1),
          .tail = tail,
          .batch_ends = order.batch_ends};
}

std::optional<BatchPlan> Loader::whole_plan() const {
  if (options_.sampler) return plan_for(own_order());
  const auto samples = source_.size();
  if (!samples) return std::nullopt;
  return plan_for({.samples = static_cast<int64_t>(*samples)});
}

void Loader::agree_on_size() {
  agreed_size_.reset();
  Communicator& ranks = *context_.ranks;
  if (!dispatches() && !is_pre_sharded()) return;
  const auto plan = reads_data() ? whole_plan() : std::nullopt;
  if (dispatches()) {
    std::vector<int64_t> sizes(ranks.size(), -1);
    for (int rank = 0; plan && rank < ranks.size(); ++rank) sizes[rank] = plan->batches_of(rank);
    agreed_size_ = decode<decltype(sizes)>(ranks.broadcast_bytes(encode(sizes), 0))[ranks.rank()];
  } else if (const Tail tail = plan_for({}).tail; tail != Tail::Keep) {
    const auto [least, most] =
        std::ranges::minmax(ranks.all_gather_number(plan ? plan->rounds() : -1));
    agreed_size_ = tail == Tail::Drop || least < 0 ? least : most;
  }
}

int64_t Loader::size() const {
  int64_t size = agreed_size_.value_or(-1);
  if (const auto plan = agreed_size_ ? std::nullopt : whole_plan()) {
    size = plan->batches_of(is_pre_sharded() ? 0 : context_.ranks->rank());
  }
  if (size < 0) fail("this DataLoader has no size(), because its data does not say how long it is");
  return size;
}

void Loader::set_epoch(int64_t epoch) {
  if (epoch < 0) fail("set_epoch() was given {}, but epochs count from 0", epoch);
  if (std::exchange(epoch_, epoch) != epoch) loaded_.reset();
}

int64_t Loader::real_rows() const {
  const auto pass = pass_.lock();
  if (!pass || !pass->is_open()) fail("real_rows() must be called inside the loop over the loader");
  return pass->shares().at(context_.ranks->rank()).real;
}

void Loader::skip_first_batches(int64_t batches) {
  if (batches < 0) fail("skip_first_batches() was given {}, but must get 0 or more", batches);
  batches_to_skip_ = batches;
  loaded_.reset();
}

int64_t Loader::first_place(const BatchPlan& plan) const {
  if (loaded_) return loaded_->place;
  return is_stream() ? batches_to_skip_ * plan.ranks * plan.batch_size
                     : plan.place_after(batches_to_skip_);
}

LoaderPosition Loader::position() const {
  LoaderPosition position{.seed = seed_, .epoch = epoch_};
  const auto pass = pass_.lock();
  if (loaded_) {
    position = *loaded_;
  } else if (pass && pass->is_open()) {
    position.is_at_end = pass->at_last_batch();
    for (int rank = 0; rank < std::ssize(pass->shares()); ++rank) {
      const Share& share = pass->shares()[rank];
      if (!is_pre_sharded() || rank == context_.ranks->rank())
        position.place = share.first + share.rows;
    }
  } else if (batches_to_skip_ > 0 && reads_data()) {
    position.place = first_place(plan_for(own_order()));
  }
  const auto samples = reads_data() ? source_.size() : std::nullopt;
  position.samples = samples ? static_cast<int64_t>(*samples) : -1;
  return position;
}

void Loader::move_to(const LoaderPosition& position) {
  seed_ = position.seed;
  epoch_ = position.epoch;
  batches_to_skip_ = 0;
  loaded_ = position;
  if (const auto pass = pass_.lock()) pass->change_course();
}

std::shared_ptr<Pass> Loader::start_pass() {
  if (const auto earlier = pass_.lock()) earlier->close();
  auto pass = std::make_shared<Pass>(shared_from_this(), context_.ranks->rank());
  pass_ = pass;
  if (context_.passes) context_.passes->add(pass);
  return pass;
}

Pass::Course Loader::open_course() {
  Communicator& ranks = *context_.ranks;
  const auto only_once = c10::make_scope_exit([&] {
    batches_to_skip_ = 0;
    loaded_.reset();
  });
  if (loaded_ && loaded_->is_at_end) {
    return {make_local_feed(std::make_unique<Prefetcher>([] { return std::nullopt; }, 0, 0),
                            ranks.size())};
  }
  const bool shares_sampler = options_.sampler && !dispatches() && !is_pre_sharded();
  if (shares_sampler || dispatches()) {
    ranks.require_same(fmt::format("a pass over a DataLoader, epoch {}", epoch_));
  }
  Order order = own_order();
  // A sampler may have a source of randomness that accel cannot seed.
  const auto share_order = [&](Communicator& among) {
    auto fields = std::tuple(order.samples, order.indices, order.batch_ends);
    std::tie(order.samples, order.indices, order.batch_ends) =
        decode<decltype(fields)>(among.broadcast_bytes(encode(fields), 0));
  };
  if (shares_sampler && ranks.size() > 1) share_order(ranks);
  if (options_.sampler && context_.readers_alike->size() > 1) {
    context_.readers_alike->require_same("a pass over a DataLoader");
    share_order(*context_.readers_alike);
  }

  BatchPlan plan = plan_for(order);
  plan.start = first_place(plan);
  const Tail tail = plan.tail;
  const bool known_even = !is_stream() && !dispatches() && !is_pre_sharded() &&
                          plan.batches_of(0) == plan.batches_of(plan.ranks - 1);

  std::unique_ptr<Prefetcher> prefetcher;
  if (reads_data()) {
    const int64_t own = is_pre_sharded() ? 0 : ranks.rank();
    RoundRequest request{.source = &source_,
                         .plan = std::move(plan),
                         .builds = {.begin = own, .end = dispatches() ? ranks.size() : own + 1},
                         .endless = is_pre_sharded() && tail == Tail::Pad};
    prefetcher = std::make_unique<Prefetcher>(
        with_uploads(is_stream() ? stream_rounds(std::move(request))
                                 : indexed_rounds(std::move(request), std::move(order.indices),
                                                  mix_seed(own_seed(), epoch_))),
        options_.num_workers, options_.num_workers * options_.prefetch_factor);
  }
  std::unique_ptr<Feed> feed;
  if (dispatches()) {
    feed = make_dispatching_feed(std::move(prefetcher), context_.ranks, source_);
  } else if (is_pre_sharded()) {
    feed = make_pre_sharded_feed(std::move(prefetcher), context_.ranks, tail);
  } else {
    feed = make_local_feed(std::move(prefetcher), ranks.size());
  }

  return {.feed = std::move(feed),
          .may_be_uneven = tail == Tail::Keep && ranks.size() > 1 && !known_even};
}

Rounds Loader::with_uploads(Rounds rounds) const {
  if (!context_.upload || options_.num_workers == 0) return rounds;
  return [rounds = std::move(rounds), upload = *context_.upload, leaves = source_.leaves] {
    auto round = rounds();
    if (!round) return round;
    round->build = [build = std::move(round->build), upload, leaves] {
      auto batches = build();
      if (batches.front()) upload.start(leaves(batches.front()));  // Any others are dispatched.
      return batches;
    };
    return round;
  };
}

void Loader::hand_out(const Erased& batch) {
  ++batches_handed_out_;
  if (context_.upload) context_.upload->finish(source_.leaves(batch));
}

LoaderHandle::LoaderHandle(Source source, DataLoaderOptions options)
    : loader_(std::make_shared<Loader>(std::move(source), std::move(options))) {}

int64_t LoaderHandle::epoch() const { return loader_->epoch(); }
void LoaderHandle::set_epoch(int64_t epoch) const { loader_->set_epoch(epoch); }
int64_t LoaderHandle::size() const { return loader_->size(); }
int64_t LoaderHandle::real_rows() const { return loader_->real_rows(); }

std::shared_ptr<Pass> LoaderHandle::start_pass() const {
  const Span span(Phase::Data, "DataLoader");
  return loader_->start_pass();
}

Erased LoaderHandle::next_batch(Pass& pass) {
  const Span span(Phase::Data, "DataLoader");
  return pass.next();
}

}  // namespace accel::detail
