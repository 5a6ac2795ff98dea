// A short program that reads data in passes, leaves some early, and restarts on other ranks.
#pragma once

#include <optional>

#include "drawn/runs.hpp"

namespace accel::tests::drawn {

enum class SourceKind : uint8_t { Tensor, Dataset, Sampler, Stream };
enum class StreamReset : uint8_t { None, Plain, WithContext };

enum class Collation : uint8_t {
  Default,
  Struct,  ///< Lists, and a tensor whose rows lie along dim 1.
  Sealed,  ///< A class with private members, which can be neither emptied nor sent.
};

/// The data, and a loader's options. A sample is its number.
struct DataPlan {
  SourceKind source = SourceKind::Tensor;
  int64_t length = 0;
  /// By the option, by LibTorch's RandomSampler, or by a stream with its context's seed.
  bool shuffles = false;
  std::optional<uint64_t> seed{};

  // Of a stream or sampler.
  bool is_endless = false;
  bool has_state = false;
  /// It counts its resets, and so has another order after each.
  bool counts_resets = false;
  bool chooses_sizes = false;
  StreamReset reset = StreamReset::Plain;
  /// A stream without `reset` starts over by itself once it has reported its end.
  bool repeats = true;

  bool pre_sharded = false;
  /// Of every five samples, this many go to `crowded_part` rather than to each part in turn.
  int64_t crowding = 0;
  int64_t crowded_part = 0;

  std::optional<bool> dispatch_batches{};
  std::optional<bool> even_batches{};
  bool split_batches = false;
  bool drop_last = false;
  std::optional<int64_t> steps_per_epoch{};
  Collation collation = Collation::Default;
};

/// From a start or a restart to the next.
struct JobPlan {
  Launch launch{};
  int ranks = 1;
  int64_t batch_size = 1;
  int64_t workers = 0;
};

enum class Exit : uint8_t {
  AtTheEnd,
  Break,
  Stop,        ///< `break` once `should_stop()` is true.
  SaveAndDie,  ///< `save_state()` inside the loop is the job's last deed.
};

struct PassPlan {
  Exit exit = Exit::AtTheEnd;
  /// The loop is left at the first update after this many batches, if it gets that far.
  int64_t batches = 0;
  /// The job then saves, and this one resumes.
  std::optional<JobPlan> restart{};
};

enum class DataLoss : uint8_t {
  Mean,
  CrossEntropy,
  GatheredContrast,
  GatheredSpread,
  GatheredTwice,      ///< The model runs again on the gathered rows.
  GatheredPrototype,  ///< Each rank's `cross_entropy` of its own rows uses the mean of all rows.
};

/// When the program checks whether its second loader has run out.
enum class Replay : uint8_t { None, AfterDrawing, BeforeDrawing };

struct DataProgram {
  /// The model, optimizer and window. It has no micro-batches.
  Program training{};
  DataPlan data{};
  DataLoss loss = DataLoss::Mean;
  /// A second loader, drawn from by hand, whose batch adds a term to each loss.
  Replay replay = Replay::None;
  DataPlan replay_data{};
  /// Over all ranks.
  int64_t replay_batch_size = 0;
  JobPlan first_job{};
  std::vector<PassPlan> passes{};
};

/// No job has more than `ranks`.
DataProgram draw_data_program(uint64_t seed, int ranks);
std::string text_of(const DataProgram& program);

/// Collective over MPI_COMM_WORLD. Only rank 0 is in every job, so only its result is complete.
/// All ranks throw what rank 0 throws.
Seen run_with_accel(const DataProgram& program, const std::filesystem::path& folder);

/// In this process alone, with the global batch size. Where the manual leaves an order open, it
/// takes the one in `seen`, and throws `std::logic_error` if the manual rules that one out.
Expected run_in_plain_libtorch(const DataProgram& program, const Seen& seen);

/// For `Seen`.
std::string batch_label(size_t pass, int64_t batch, std::string_view what);

}  // namespace accel::tests::drawn
