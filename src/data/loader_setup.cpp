#include "data/loader_setup.hpp"

#include <torch/data/samplers/distributed.h>
#include <torch/data/samplers/sequential.h>

#include <algorithm>

#include "base/report.hpp"
#include "data/active_passes.hpp"
#include "torch_internals/random_operators.hpp"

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
  require_at_least("steps_per_epoch", options.steps_per_epoch.value_or(1), 1);
  if (is_stream && (options.shuffle || options.sampler)) {
    fail(
        "a stream has no random access, so its DataLoader takes neither shuffle nor a sampler. "
        "Shuffle inside the stream.");
  }
  if (options.shuffle && options.sampler) {
    fail("a DataLoader takes shuffle or a sampler, not both: the sampler decides the order");
  }
  if (options.pre_sharded && options.dispatch_batches == true) {
    fail(
        "a DataLoader takes pre_sharded or dispatch_batches, not both: either each rank reads its "
        "own data, or rank 0 reads all of it");
  }
  if (options.pre_sharded && options.split_batches && options.sampler) {
    fail(
        "a pre-sharded DataLoader with a sampler cannot split_batches. Give the batch_size per "
        "rank.");
  }
  if (options.steps_per_epoch && options.even_batches == false && !options.drop_last) {
    fail(
        "a DataLoader takes steps_per_epoch or even_batches=false, not both: the first gives all "
        "ranks as many batches");
  }
}

void require_sendable(const Source& source) {
  if (source.encode != nullptr) return;
  fail(
      "one rank reads this DataLoader's data for others, but cannot send them this type of batch. "
      "Collate into tensors, numbers and strings, in vectors, maps, tuples, Examples or structs of "
      "up to 8 public fields. If every rank's copy of the data yields the same, you may also set "
      "dispatch_batches to false.");
}

}  // namespace

LoaderSetup::LoaderSetup(Source source, DataLoaderOptions options)
    : source_(std::move(source)),
      options_(std::move(options)),
      depth_(std::max<int64_t>(options_.num_workers * options_.prefetch_factor, 1)) {
  validate(options_, is_stream());
  if (options_.dispatch_batches == true) require_sendable(source_);
  watch_random_operators();
}

void LoaderSetup::join(LoaderContext context) {
  Communicator& world = *context.world;
  const auto samples = options_.pre_sharded || dispatches() ? std::nullopt : source_.size();
  const auto shown = [](const auto& option) {
    return option ? fmt::format("{}", *option) : "unset";
  };
  world.require_same(
      fmt::format("prepare(DataLoader), samples={} batch_size={} shuffle={} drop_last={} "
                  "even_batches={} split_batches={} dispatch_batches={} pre_sharded={} sampler={} "
                  "steps_per_epoch={}",
                  samples ? std::to_string(*samples) : "any", options_.batch_size, options_.shuffle,
                  options_.drop_last, shown(options_.even_batches), options_.split_batches,
                  dispatches(), options_.pre_sharded, options_.sampler != nullptr,
                  shown(options_.steps_per_epoch)),
      "Give all ranks the same data and options, or set pre_sharded if each has its own data.");
  const int ranks = context.data_ranks;
  if (options_.split_batches && options_.batch_size % ranks != 0) {
    fail("split_batches cannot divide a batch_size of {} among {} ranks. Use a multiple of {}.",
         options_.batch_size, ranks, ranks);
  }
  using Distributed = torch::data::samplers::DistributedSampler<>;
  if (!options_.pre_sharded && dynamic_cast<Distributed*>(options_.sampler.get()) != nullptr) {
    fail(
        "a DistributedSampler already picks one rank's samples, and the DataLoader would divide "
        "them again. Set pre_sharded, or use shuffle in place of the sampler.");
  }
  if (dispatches() && world.size() > (options_.pre_sharded ? ranks : 1)) require_sendable(source_);
  if (options_.sampler) depth_ = world.all_gather_number(depth_)[0];
  options_.batch_size = options_.batch_size / context_.joined_batches * context.joined_batches;
  context_ = std::move(context);
}

int64_t LoaderSetup::batch_size_per_rank() const {
  return options_.batch_size / (options_.split_batches ? context_.data_ranks : 1);
}

bool LoaderSetup::has_random_order() const {
  const auto* sampler = options_.sampler.get();
  return options_.shuffle || (sampler != nullptr &&
                              typeid(*sampler) != typeid(torch::data::samplers::SequentialSampler));
}

Tail LoaderSetup::tail() const {
  if (options_.drop_last) return Tail::Drop;
  if (!options_.even_batches) return Tail::Spread;
  return *options_.even_batches ? Tail::Pad : Tail::Keep;
}

bool LoaderSetup::dispatches() const { return options_.dispatch_batches.value_or(is_stream()); }

bool LoaderSetup::may_end_unevenly() const {
  const int ranks = context_.data_ranks;
  if (tail() != Tail::Keep || ranks == 1) return false;
  if (is_stream() || dispatches() || options_.pre_sharded) return true;
  if (options_.sampler) return false;  // Its last round will show it.
  const BatchPlan plan = plan_for(ranks);
  const int64_t count = samples().value_or(0);
  return plan.batches_of(0, count) != plan.batches_of(ranks - 1, count);
}

bool LoaderSetup::can_read_any_part() const {
  return options_.pre_sharded && source_.takes_context && tail() != Tail::Keep;
}

ReadingPlan LoaderSetup::readers(int64_t parts) const {
  if (!ranks_end_separately())
    return plan_readers(context_.data_rank_of, context_.world->rank(), parts, dispatches());
  const Communicator& alike = *context_.model_ranks;
  ReadingPlan readers = plan_readers(std::vector<int>(alike.size()), alike.rank(), 1, dispatches());
  if (!readers.parts.empty()) readers.parts = {data_rank()};
  return readers;
}

BatchPlan LoaderSetup::plan_for(int64_t ranks) const {
  return {.ranks = ranks,
          .batch_size = batch_size_per_rank(),
          .tail = tail(),
          .avoids_single_rows = context_.passes && context_.passes->has_batch_norm};
}

std::shared_ptr<Communicator> LoaderSetup::sampler_ranks() const {
  if (dispatches()) return make_single_communicator();
  return options_.pre_sharded ? context_.model_ranks : context_.world;
}

std::vector<Cursor> LoaderSetup::own_cursors(const LoaderPosition& position) const {
  std::vector<Cursor> cursors;
  for (const int64_t part : readers(position.parts).parts) {
    const auto known = std::ranges::find(position.cursors, part, &Cursor::part);
    cursors.push_back(known != position.cursors.end() ? *known : Cursor{.part = part});
  }
  return cursors;
}

std::optional<Stateful> LoaderSetup::own_state(const LoaderPosition& position) const {
  if ((!source_.state && !options_.sampler) || readers(position.parts).parts.empty())
    return std::nullopt;
  if (!options_.sampler) return source_.state;
  return sampler_ranks()->rank() == 0 ? state_of_sampler(*options_.sampler) : std::nullopt;
}

std::optional<int64_t> LoaderSetup::samples() const {
  if (dispatches() && readers(parts()).parts.empty()) return std::nullopt;
  const auto size = source_.size();
  return size ? static_cast<int64_t>(*size) : -1;
}

void LoaderSetup::skip_rounds(Cursor& cursor, int64_t rounds) const {
  const int64_t served = options_.pre_sharded ? 1 : context_.data_ranks;
  if (options_.sampler) {
    cursor.batches_to_skip = rounds * (options_.split_batches ? 1 : served);
  } else {
    cursor.place = rounds * plan_for(served).round_size();
  }
}

// The batches of each data rank that this rank cuts rounds for, or -1 where that is not known.
std::vector<int64_t> LoaderSetup::count_for_served(LoaderPosition start, Cutter* cutter) const {
  const ReadingPlan own = readers(parts());
  const BatchPlan plan = plan_for(std::ssize(own.served));
  std::vector<int64_t> counts(own.served.size(), -1);
  if (!options_.sampler || own.served.empty()) {
    const int64_t count = samples().value_or(-1);
    for (int64_t rank = 0; rank < plan.ranks && count >= 0; ++rank)
      counts[rank] = plan.batches_of(rank, count);
    return counts;
  }
  // A sampler tells its length only by running, so its state is put back afterwards.
  std::unique_ptr<Cutter> trial;
  const auto stateful = state_of_sampler(*options_.sampler);
  c10::IValue before;
  if (cutter == nullptr || !cutter->count_batches(0)) {
    if (stateful) before = copy_state_of(*stateful);
    start.cursors = {{.part = own.parts[0]}};
    trial = cut_by_sampler({&source_, &options_, plan, start}, make_single_communicator());
    cutter = trial.get();
  }
  for (int64_t rank = 0; rank < plan.ranks && (rank == 0 || counts[0] >= 0); ++rank)
    counts[rank] = cutter->count_batches(rank).value_or(-1);
  if (stateful) restore_state(*stateful, before);
  return counts;
}

void LoaderSetup::agree_on_size(const LoaderPosition& start) {
  agreed_size_.reset();
  const ReadingPlan own = readers(parts());
  if (own.is_local || options_.steps_per_epoch) return;
  Communicator& ranks = ranks_end_separately() ? *context_.model_ranks : *context_.world;
  std::vector<int64_t> sizes(own.data_ranks, -1);
  const auto counts = count_for_served(start, nullptr);
  for (size_t slot = 0; slot < counts.size(); ++slot) sizes[own.served[slot]] = counts[slot];
  ranks.all_reduce(at::from_blob(sizes.data(), {own.data_ranks}, at::kLong), ReduceOp::Max);
  const auto [least, most] = std::ranges::minmax(sizes);
  agreed_size_ = tail() == Tail::Drop || least < 0 ? least : most;
  if (tail() == Tail::Keep) agreed_size_ = sizes[own.data_rank_of[ranks.rank()]];
}

int64_t LoaderSetup::count_batches(const LoaderPosition& start, const Feed* feed) const {
  if (options_.steps_per_epoch) return *options_.steps_per_epoch;
  if (agreed_size_) return *agreed_size_;
  const auto counts = count_for_served(start, feed != nullptr ? feed->cutter() : nullptr);
  return counts.at(counts.size() == 1 ? 0 : data_rank());
}

std::unique_ptr<Feed> LoaderSetup::open(LoaderPosition start) const {
  Feed::Setup setup{.source = &source_,
                    .ranks = ranks_end_separately() ? context_.model_ranks : context_.world,
                    .readers = readers(start.parts),
                    .plan = {},
                    .prefetching = {options_.num_workers, depth_, /*cuts_on_workers=*/is_stream()},
                    .upload = context_.upload,
                    .shares_parts = start.parts != parts()};
  for (int rank = 0; rank < setup.ranks->size(); ++rank) {
    if (setup.readers.reader_of[rank] != rank) require_sendable(source_);
  }
  setup.plan = plan_for(std::ssize(setup.readers.served));
  // Elsewhere the plan avoids single rows by itself.
  setup.doubles_single_rows = setup.plan.avoids_single_rows && at::GradMode::is_enabled() &&
                              setup.plan.batch_size > 1 && setup.readers.data_ranks > 1 &&
                              tail() != Tail::Keep && (start.parts > 1 || tail() == Tail::Pad);
  start.cursors = own_cursors(start);
  try {
    if (!start.cursors.empty()) add_cutter(setup, std::move(start));
  } catch (...) {
    setup.cutter = cut_to_failure(setup.plan, "cannot start reading");
  }
  return std::make_unique<Feed>(std::move(setup));
}

void LoaderSetup::add_cutter(Feed::Setup& setup, LoaderPosition start) const {
  if (const auto stateful = own_state(start)) {
    Cursor& first = start.cursors[0];
    const c10::IValue& known = first.is_done ? first.state : first.first_state;
    restore_state(*stateful, known);
    if (known.isNone()) first.first_state = copy_state_of(*stateful);
  }
  setup.start = start.cursors;
  CutterRequest request{&source_, &options_, setup.plan, std::move(start)};
  if (!is_stream() && source_.size().value_or(0) > 0)
    setup.spare = Round{.rows = {1}, .make = read_indices(request, 0, {0})};
  if (is_stream()) {
    setup.cutter = cut_stream(std::move(request));
  } else if (options_.sampler) {
    setup.cutter = cut_by_sampler(std::move(request), sampler_ranks());
  } else {
    setup.cutter = cut_in_order(std::move(request));
  }
}

}  // namespace accel::detail
