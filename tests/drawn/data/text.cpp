#include <fmt/format.h>

#include "drawn/data/program.hpp"
#include "drawn/words.hpp"

namespace accel::tests::drawn {
namespace {

template <typename T>
std::string option_if_set(const char* name, const std::optional<T>& value) {
  return value ? fmt::format(", {}={}", name, *value) : "";
}

std::string text_of_data(const DataPlan& data) {
  return word_for(data.source, {"a tensor", "a dataset", "a sampler", "a stream"}) +
         (data.is_endless ? " without end" : fmt::format(" of {} samples", data.length)) +
         word_for(data.reset, {", no reset", "", ", reset(context)"}) +
         words_if(!data.repeats, ", read once") + words_if(data.has_state, ", with state") +
         words_if(data.counts_resets, ", counts its resets") +
         words_if(data.chooses_sizes, ", chooses sizes") + words_if(data.shuffles, ", shuffled") +
         option_if_set("seed", data.seed) +
         (data.pre_sharded ? fmt::format(", pre_sharded with {} of 5 to part {}", data.crowding,
                                         data.crowded_part)
                           : "") +
         option_if_set("dispatch_batches", data.dispatch_batches) +
         option_if_set("even_batches", data.even_batches) +
         words_if(data.split_batches, ", split_batches") + words_if(data.drop_last, ", drop_last") +
         option_if_set("steps_per_epoch", data.steps_per_epoch) +
         word_for(data.collation, {"", ", collated to a struct", ", collated to a sealed class"});
}

std::string text_of_job(const JobPlan& job) {
  return fmt::format("{} rank(s), batch_size={}, num_workers={}, {}", job.ranks, job.batch_size,
                     job.workers, text_of(job.launch));
}

}  // namespace

std::string batch_label(size_t pass, int64_t batch, std::string_view what) {
  return fmt::format("in pass {}, batch {:2}: {}", pass, batch, what);
}

std::string text_of(const DataProgram& program) {
  const Program& training = program.training;
  std::string text = fmt::format(
      "data: {}\nmodel: an MLP{}{}, {}\nloop: windows of {} {} accumulate(), {}\n",
      text_of_data(program.data), words_if(training.has_batch_norm, " with BatchNorm"),
      words_if(training.flattens, " that flattens"), name_of(training.precision),
      training.accumulation_steps, training.calls_accumulate ? "with" : "without",
      word_for(program.loss, {"a mean loss", "cross_entropy", "cross_entropy after gather",
                              "a mean after gather", "the model again after gather",
                              "cross_entropy of own rows, with a gathered mean"}));
  if (program.replay != Replay::None) {
    text += fmt::format("by hand, checked {} drawing: {}, batch_size={}\n",
                        word_for(program.replay, {"", "after", "before"}),
                        text_of_data(program.replay_data), program.replay_batch_size);
  }
  text += fmt::format("start on {}\n", text_of_job(program.first_job));
  for (size_t index = 0; const PassPlan& pass : program.passes) {
    text += fmt::format(
        "pass {}: {}{}\n", index++,
        word_for(pass.exit, {"to its end", "break", "should_stop() and break", "save and die"}),
        pass.exit == Exit::AtTheEnd ? "" : fmt::format(" after {} batch(es)", pass.batches));
    if (pass.restart) text += fmt::format("resume on {}\n", text_of_job(*pass.restart));
  }
  return text;
}

}  // namespace accel::tests::drawn
