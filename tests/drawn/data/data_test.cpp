// Draws programs that read data in many ways, and holds each to docs/data.md: the batches and
// weights of one process with the global batch size, or a refusal that the manual gives.
//
// DRAWN_SEEDS chooses the programs: seeds and ranges, as in 17 or 17,100-1999.
#include <accel/mpi.hpp>

#include "drawn/data/program.hpp"
#include "support/checks.hpp"

namespace accel::tests::drawn {
namespace {

/// A refusal counts only if its message has the words and the program does what they name.
struct DataRefusal {
  const char* words;
  bool (*applies_to)(const DataProgram&);
};

bool changes_ranks(const DataProgram& program) {
  return std::ranges::any_of(program.passes, [&](const PassPlan& pass) {
    return pass.restart && pass.restart->ranks != program.first_job.ranks;
  });
}

bool moves_fixed_parts(const DataProgram& program) {
  return program.data.pre_sharded && program.data.reset != StreamReset::WithContext &&
         changes_ranks(program);
}

bool sends_sealed_batches(const DataProgram& program) {
  const DataPlan& data = program.data;
  return data.collation == Collation::Sealed &&
         data.dispatch_batches.value_or(data.source == SourceKind::Stream) &&
         (!data.pre_sharded || changes_ranks(program));
}

bool lends_sealed_batches(const DataProgram& program) {
  return program.data.collation == Collation::Sealed && program.data.pre_sharded;
}

bool has_no_data_for_its_steps(const DataProgram& program) {
  const DataPlan& data = program.data;
  const auto is_short = [&](const JobPlan& job) {
    const int64_t batch = job.batch_size * (data.split_batches ? 1 : job.ranks);
    return data.crowding > 0 || (!data.is_endless && data.length < batch);
  };
  const bool drops_all =
      is_short(program.first_job) || std::ranges::any_of(program.passes, [&](const PassPlan& pass) {
        return pass.restart && is_short(*pass.restart);
      });
  return data.steps_per_epoch &&
         (data.length == 0 || !data.repeats || (data.drop_last && drops_all));
}

constexpr std::array<DataRefusal, 4> accepted_data_refusals{
    {{"it stopped in the middle of data in", moves_fixed_parts},
     {"cannot send them this type of batch", sends_sealed_batches},
     {"has no sample to make an empty batch from", lends_sealed_batches},
     {"give no batch when they start over", has_no_data_for_its_steps}}};

// On two ranks, these draw rare combinations that need code of their own.
std::vector<uint64_t> rare_data_seeds() {
  return {
      40,   // Ranks share another job's parts of a stream.
      53,   // A second loader is resumed on other ranks.
      55,   // BatchNorm, and a sampler that chooses its sizes.
      842,  // A window, padding and a cross_entropy of gathered rows.
  };
}

class DrawnDataPrograms : public testing::TempDirTest {
 protected:
  void SetUp() override {
    MPI_Initialized(&found_mpi_);
    int provided = 0;
    if (found_mpi_ == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  }

  void TearDown() override {
    if (found_mpi_ == 0) MPI_Finalize();
  }

  /// Collective. On rank 0 it returns "matched", the refusal or "failed".
  static std::string check(const DataProgram& program, const std::filesystem::path& folder) {
    SCOPED_TRACE(fmt::format("to run it alone, set DRAWN_SEEDS={}\n{}", program.training.seed,
                             text_of(program)));
    const bool judges = detail::launched_rank() == 0;
    try {
      const Seen seen = run_with_accel(program, folder);
      if (!judges) return {};
      const std::string wrong =
          differences(program.training, seen, run_in_plain_libtorch(program, seen));
      if (wrong.empty()) return "matched";
      ADD_FAILURE() << wrong;
    } catch (const Error& error) {
      if (!judges) return {};
      for (const auto& [words, applies_to] : accepted_data_refusals) {
        if (contains(error.what(), {words}) && applies_to(program))
          return fmt::format("refused with \"{}\"", words);
      }
      ADD_FAILURE() << "a job threw: " << error.what();
    } catch (const std::logic_error& error) {
      ADD_FAILURE() << error.what();
    }
    return "failed";
  }

 private:
  int found_mpi_ = 0;
};

TEST_F(DrawnDataPrograms, MatchOneProcessOrAreRefusedByName) {
  const std::filesystem::path folder = Accelerator().broadcast_object(temp_dir().string());
  const auto seeds = chosen_seeds(8, rare_data_seeds());
  std::map<std::string, uint64_t> outcomes;
  for (const uint64_t seed : seeds) {
    ++outcomes[check(draw_data_program(seed, detail::launched_ranks()),
                     folder / std::to_string(seed))];
  }
  if (detail::launched_rank() > 0) return;
  for (const auto& [outcome, count] : outcomes) fmt::print("{:5} {}\n", count, outcome);
  // Refusing everything is no way to pass.
  EXPECT_GE(outcomes["matched"], seeds.size() * 3 / 4);
}

}  // namespace
}  // namespace accel::tests::drawn
