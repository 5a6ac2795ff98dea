// Draws short programs from what users do, and holds each to accel's promise: the result of plain
// LibTorch in one process, or a refusal that names the cause.
//
// DRAWN_SEEDS chooses the programs: seeds and ranges, as in 17 or 17,100-1999.
#include <fmt/ranges.h>

#include "drawn/runs.hpp"
#include "support/checks.hpp"

namespace accel::tests::drawn {
namespace {

/// A refusal counts only if its message has the words and the program does what they name.
struct Refusal {
  const char* words;
  bool (*applies_to)(const Program&);
};

bool restarts_after(const MicroBatch& batch) {
  return std::ranges::count(batch.then, Action::Kind::Restart, &Action::kind) > 0;
}

bool saves_inside_a_window(const Program& program) {
  return std::ranges::any_of(program.micro_batches, [](const MicroBatch& batch) {
    return !batch.closes && restarts_after(batch);
  });
}

bool saves_unused_gradients(const Program& program) {
  return std::ranges::any_of(program.micro_batches, [&](const MicroBatch& batch) {
    const bool clears_later = batch.ending == Ending::SkipAndClear && program.clears_first;
    return (clears_later || batch.ending == Ending::SkipAndKeep) && restarts_after(batch);
  });
}

// Neither accumulate(), nor a loader, nor a call of step() ends some micro-batch.
bool leaves_a_micro_batch_open(const Program& program) {
  if (program.accumulation_steps == 1 || program.calls_accumulate || program.feed == Feed::Loader)
    return false;
  return program.guarded != Guarded::Nothing ||
         std::ranges::any_of(program.micro_batches, [&](const MicroBatch& batch) {
           return batch.ending == Ending::SkipAndKeep ||
                  (batch.ending == Ending::SkipAndClear && program.is_gan());
         });
}

// With two optimizers and two losses, that might be meant to keep one loss from one optimizer.
bool clears_without_stepping(const Program& program) {
  return program.accumulation_steps > 1 && program.guarded == Guarded::Step &&
         program.optimizers != Optimizers::One && program.splits_loss;
}

// Late groups get their saved state when training goes on, and by then their optimizer is gone.
bool drops_late_groups(const Program& program) {
  return std::ranges::any_of(program.micro_batches, [](const MicroBatch& batch) {
    const auto restart = std::ranges::find(batch.then, Late::Groups, &Action::late);
    return std::ranges::count(restart, batch.then.end(), Action::Kind::ReplaceHeadWithNewOptimizers,
                              &Action::kind) > 0;
  });
}

constexpr std::array<Refusal, 5> accepted_refusals{
    {{"save_state() was called inside an accumulation window", saves_inside_a_window},
     {"save_state() was called between backward() and optimizer.step()", saves_unused_gradients},
     {"it is not clear where a micro-batch ends", leaves_a_micro_batch_open},
     {"that add_param_group() has not added again", drops_late_groups},
     {"zero_grad() was called inside an accumulation window but step() was not",
      clears_without_stepping}}};

// On two ranks, these draw rare combinations that need code of their own.
std::vector<uint64_t> rare_seeds() {
  return {
      96,   // New optimizers in a loop without accumulate().
      114,  // A save with a replaced, sharded head in the optimizer.
      152,  // The scaler, two backward calls and an empty shard.
      204,  // A scheduler after a skipped window.
      684,  // A save after a skip, with a layer in no optimizer.
  };
}

class DrawnPrograms : public testing::TempDirTest {
 protected:
  /// Collective. Returns "matched", the refusal or "failed".
  static std::string check(const Program& program, const std::filesystem::path& folder) {
    SCOPED_TRACE(
        fmt::format("to run it alone, set DRAWN_SEEDS={}\n{}", program.seed, text_of(program)));
    try {
      const Seen seen = run_with_accel(program, folder);
      const std::string wrong = differences(program, seen, run_in_plain_libtorch(program));
      if (wrong.empty()) return "matched";
      ADD_FAILURE() << wrong;
    } catch (const Error& error) {
      for (const auto& [words, applies_to] : accepted_refusals) {
        if (contains(error.what(), {words}) && applies_to(program))
          return fmt::format("refused with \"{}\"", words);
      }
      ADD_FAILURE() << "accel refused it: " << error.what();
    } catch (const c10::Error& error) {
      ADD_FAILURE() << "LibTorch threw: " << error.what_without_backtrace();
    }
    return "failed";
  }
};

TEST_F(DrawnPrograms, MatchPlainLibTorchOrAreRefusedByName) {
  const std::filesystem::path folder = Accelerator().broadcast_object(temp_dir().string());
  const auto seeds = chosen_seeds(32, rare_seeds());
  std::map<std::string, uint64_t> outcomes;
  for (const uint64_t seed : seeds)
    ++outcomes[check(draw_program(seed, detail::launched_ranks()), folder / std::to_string(seed))];
  if (detail::launched_rank() == 0) {
    for (const auto& [outcome, count] : outcomes) fmt::print("{:5} {}\n", count, outcome);
  }
  // Refusing everything is no way to pass.
  EXPECT_GE(outcomes["matched"], seeds.size() * 2 / 3);
}

TEST_F(DrawnPrograms, WouldFailUnderEveryPrecisionIfGradientsWereATenthTooLarge) {
  std::set<Precision> covered;
  for (uint64_t seed = 0; covered.size() <= static_cast<size_t>(Precision::Fp16O2); ++seed) {
    const Program program = draw_program(seed, detail::launched_ranks());
    // Clipping undoes a gradient's scale.
    if (program.clipping != Clipping::None || !covered.insert(program.precision).second) continue;
    Seen faulty;
    for (const auto& [label, expectation] : run_in_plain_libtorch(program, 1.1))
      faulty[label] = expectation.value;
    EXPECT_NE(differences(program, faulty, run_in_plain_libtorch(program)), "") << text_of(program);
  }
}

}  // namespace
}  // namespace accel::tests::drawn
