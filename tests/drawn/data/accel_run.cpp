// A drawn data program as a user of accel writes it. Each job runs on the first of MPI's ranks.
#include <accel/mpi.hpp>

#include <csignal>
#include <thread>
#include <variant>

#include "drawn/data/sources.hpp"
#include "support/checks.hpp"

namespace accel::tests::drawn {
namespace {

struct StructBatch {
  at::Tensor columns;
  std::vector<std::string> names;
  int64_t count = 0;
};

class SealedBatch {
 public:
  explicit SealedBatch(at::Tensor samples) : samples_(std::move(samples)) {}
  [[nodiscard]] const at::Tensor& samples() const { return samples_; }

 private:
  at::Tensor samples_;
};

at::Tensor samples_in(const at::Tensor& batch) { return batch; }
at::Tensor samples_in(const SealedBatch& batch) { return batch.samples(); }
at::Tensor samples_in(const StructBatch& batch) {
  EXPECT_EQ(batch.columns.size(1), batch.count);
  EXPECT_EQ(std::ssize(batch.names), batch.count);
  return batch.columns[0];
}

StructBatch collate_to_struct(const std::vector<at::Tensor>& samples) {
  return {at::stack(samples).unsqueeze(0), {samples.size(), "a name"}, std::ssize(samples)};
}

SealedBatch collate_to_sealed(const std::vector<at::Tensor>& samples) {
  return SealedBatch(at::stack(samples));
}

using DrawnLoader =
    std::variant<DataLoader<at::Tensor>, DataLoader<StructBatch>, DataLoader<SealedBatch>>;

template <typename Data>
DrawnLoader collating(Data source, const DataPlan& data, const DataLoaderOptions& options) {
  if (data.collation == Collation::Default) return DataLoader(std::move(source), options);
  if (data.collation == Collation::Struct)
    return DataLoader(std::move(source), options, collate_to_struct);
  return DataLoader(std::move(source), options, collate_to_sealed);
}

template <StreamReset Reset>
DrawnLoader streaming(const DataPlan& data, int part, int parts, const DataLoaderOptions& options) {
  if (data.has_state) return collating(ListedStream<Reset, true>(data, part, parts), data, options);
  return collating(ListedStream<Reset, false>(data, part, parts), data, options);
}

DrawnLoader make_drawn_loader(DataPlan data, const JobPlan& job, int rank) {
  const int part = data.pre_sharded ? rank : 0;
  const int parts = data.pre_sharded ? job.ranks : 1;
  DataLoaderOptions options{.batch_size = job.batch_size,
                            .shuffle = data.shuffles && data.source <= SourceKind::Dataset,
                            .drop_last = data.drop_last,
                            .even_batches = data.even_batches,
                            .split_batches = data.split_batches,
                            .dispatch_batches = data.dispatch_batches,
                            .pre_sharded = data.pre_sharded,
                            .num_workers = job.workers,
                            .seed = data.seed,
                            .steps_per_epoch = data.steps_per_epoch};
  if (data.source == SourceKind::Stream) {
    using enum StreamReset;
    if (data.reset == None) return streaming<None>(data, part, parts, options);
    if (data.reset == Plain) return streaming<Plain>(data, part, parts, options);
    return streaming<WithContext>(data, part, parts, options);
  }
  DataPlan stored = data;
  stored.is_endless = false;
  const Samples samples = list_samples(stored, part, parts, 0);
  if (data.source == SourceKind::Tensor) return collating(at::tensor(samples), data, options);
  if (data.source == SourceKind::Sampler)
    options.sampler = make_drawn_sampler(data, std::ssize(samples));
  return collating(ListedDataset{samples}, data, options);
}

class DataJob {
 public:
  DataJob(const DataProgram& program, const JobPlan& job, size_t first_pass, MPI_Comm ranks,
          const std::filesystem::path& folder, Seen& seen)
      : program_(program),
        job_(job),
        pass_(first_pass),
        seen_(seen),
        accelerator_(borrow(ranks), options_for(program.training, job.launch, job.ranks, folder)),
        rank_(accelerator_.process_index()),
        objects_(program.training, rank_ + (100 * first_pass)),
        model_(accelerator_.prepare(objects_.net)),
        optimizer_(accelerator_.prepare(*objects_.optimizers[0])) {
    objects_.call_net = [this](const at::Tensor& input) { return model_(input); };
  }

  /// Until the next restart.
  void run() {
    // A restarted job must take its seeds from the checkpoint.
    torch::manual_seed(program_.training.seed + pass_);
    std::visit([&](const auto& loader) { run(accelerator_.prepare(loader)); },
               make_drawn_loader(program_.data, job_, rank_));
  }

 private:
  template <typename Batch>
  void run(const DataLoader<Batch>& loader) {
    if (program_.replay != Replay::None) {
      JobPlan job = job_;
      job.batch_size = program_.replay_batch_size;
      replay_ =
          accelerator_.prepare(std::get<0>(make_drawn_loader(program_.replay_data, job, rank_)));
    }
    EXPECT_EQ(accelerator_.resume(), pass_ > 0);
    if (replay_) next_replay_ = replay_->begin();
    for (; pass_ < program_.passes.size(); ++pass_) {
      const PassPlan& plan = program_.passes[pass_];
      batch_ = 0;
      for (const Batch& batch : loader) {
        see("the epoch", {loader.epoch()});
        train(samples_in(batch), loader.real_rows());
        if (++batch_ < plan.batches || !accelerator_.sync_gradients()) continue;
        if (plan.exit == Exit::SaveAndDie) return save();
        if (plan.exit == Exit::Break || (plan.exit == Exit::Stop && is_told_to_stop())) break;
      }
      if (plan.restart) return save();
    }
    see_weights();
  }

  void train(const at::Tensor& samples, int64_t real_rows) {
    const Samples all = accelerator_.gather_object(numbers_of(samples.narrow(0, 0, real_rows)));
    see("the samples", all);
    see("gather_for_metrics()", numbers_of(accelerator_.gather_for_metrics(samples)));
    if (program_.data.drop_last) {
      EXPECT_EQ(samples.size(0), own_batch_size());
    }
    if (objects_.net->norm) avoid_single_rows(samples.size(0), std::ssize(all));
    if (!program_.training.calls_accumulate) return step(samples);
    const auto scope = accelerator_.accumulate();
    step(samples);
  }

  void step(const at::Tensor& samples) {
    const auto gather = [&](const at::Tensor& rows) { return accelerator_.gather(rows); };
    at::Tensor loss = data_loss(objects_, program_.loss, samples, gather);
    if (replay_) loss = loss + data_loss(objects_, DataLoss::Mean, draw_by_hand(), {});
    accelerator_.backward(loss);
    optimizer_.step();
    optimizer_.zero_grad();
    see("end_of_dataloader()", {accelerator_.end_of_dataloader() ? 1 : 0});
    see("sync_gradients()", {accelerator_.sync_gradients() ? 1 : 0});
  }

  at::Tensor draw_by_hand() {
    if (!next_replay_ || !replay_) throw std::logic_error("the program has no replay loader");
    auto& next = *next_replay_;
    const auto& replay = *replay_;
    if (program_.replay == Replay::BeforeDrawing && next == replay.end()) next = replay.begin();
    at::Tensor samples = *next;
    ++next;
    if (program_.replay == Replay::AfterDrawing && next == replay.end()) next = replay.begin();
    see("the second loader's samples", accelerator_.gather_object(numbers_of(samples)));
    return samples;
  }

  // LibTorch's BatchNorm refuses to train on one row, so such a batch uses the running statistics.
  void avoid_single_rows(int64_t own_rows, int64_t all_rows) {
    const bool has_one = std::ranges::count(accelerator_.gather_object(own_rows), 1) > 0;
    // A lone sample may come with a copy as padding, but one process would still have one row.
    const bool is_refused = has_one || all_rows == 1;
    objects_.net->norm->train(!is_refused);
    if (!is_refused) return;
    see("a single row", {1});
    if (all_rows > 1 && own_batch_size() > 1 && program_.data.even_batches != false)
      throw std::logic_error(batch_label(pass_, batch_, "BatchNorm gets one row on a rank"));
  }

  [[nodiscard]] int64_t own_batch_size() const {
    return job_.batch_size / (program_.data.split_batches ? job_.ranks : 1);
  }

  bool is_told_to_stop() {
    std::ignore = accelerator_.should_stop();  // From now on the signal does not end the process.
    if (accelerator_.is_last_process()) std::ignore = std::raise(SIGUSR1);
    return accelerator_.should_stop();
  }

  void save() {
    accelerator_.save_state();
    accelerator_.wait_for_save();
  }

  void see_weights() {
    std::vector<at::Tensor> all;
    for (const auto& item : accelerator_.get_state_dict(model_)) {
      all.push_back(item.value().detach().to(at::kDouble, false, /*copy=*/true).flatten());
      seen_["at the end: " + item.key()] = all.back();
    }
    EXPECT_TRUE(same_on_all_ranks(at::cat(all)));
  }

  void see(std::string_view what, const Samples& values) {
    seen_[batch_label(pass_, batch_, what)] = at::tensor(values);
  }

  const DataProgram& program_;
  JobPlan job_;
  size_t pass_;
  int64_t batch_ = 0;
  Seen& seen_;
  Accelerator accelerator_;
  int rank_;
  Objects objects_;
  PreparedModel<std::shared_ptr<Mlp>> model_;
  PreparedOptimizer optimizer_;
  std::optional<DataLoader<at::Tensor>> replay_;
  std::optional<DataLoader<at::Tensor>::Iterator> next_replay_;
};

// Returns rank 0's text. A rank that has no part in a job sleeps here, where MPI would spin.
std::string wait_for_text(std::string text) {
  constexpr int longest = 2000;
  text.resize(longest);
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(text.data(), longest - 1, MPI_CHAR, 0, MPI_COMM_WORLD, &request);
  for (int is_done = 0; is_done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  }
  return text.substr(0, text.find('\0'));  // NOLINT(*MPI-Checker): MPI_Test has ended the request.
}

}  // namespace

Seen run_with_accel(const DataProgram& program, const std::filesystem::path& folder) {
  Seen seen;
  const int rank = detail::launched_rank();
  for (size_t pass = 0; pass < program.passes.size(); ++pass) {
    const auto job = pass == 0 ? program.first_job : program.passes[pass - 1].restart;
    if (!job) continue;
    MPI_Comm ranks = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank < job->ranks ? 0 : 1, rank, &ranks);
    std::string error;
    try {
      if (rank < job->ranks) DataJob(program, *job, pass, ranks, folder, seen).run();
    } catch (const std::exception& exception) {
      error = exception.what();
    }
    MPI_Comm_free(&ranks);
    const std::string first_error = wait_for_text(error);
    if (rank < job->ranks) {
      EXPECT_EQ(error.empty(), first_error.empty()) << "only some ranks threw: " << error;
    }
    if (!first_error.empty()) throw Error(first_error);
  }
  return seen;
}

}  // namespace accel::tests::drawn
