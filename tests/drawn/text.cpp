#include <fmt/format.h>
#include <fmt/ranges.h>

#include "drawn/program.hpp"
#include "drawn/words.hpp"

namespace accel::tests::drawn {
namespace {

std::string text_of(const Action& action) {
  return word_for(action.kind,
                  {"freeze ", "thaw ", "add a group with ", "add a group with a new tensor",
                   "replace the head, and add a group with it",
                   "replace the head and the optimizers", "shrink the weights in place",
                   "copy the average into the model", "evaluate", "evaluate on rank 0 alone",
                   "get_state_dict", "save, start again and resume under "}) +
         action.layer + words_if(action.prepares_again, "; prepare the model again") +
         (action.kind == Action::Kind::Restart ? text_of(action.launch) : "") +
         word_for(action.late, {"", "; then prepare the optimizers", "; then add the groups"});
}

std::string text_of_loop(const Program& program) {
  return fmt::format("windows of {} {} accumulate(), ", program.accumulation_steps,
                     program.calls_accumulate ? "with" : "without") +
         word_for(program.feed, {"a loader", "no loader", "weighted losses"}) +
         (program.calls_forward ? ", model->forward(x)" : ", model(x)") +
         words_if(program.classifies, ", cross_entropy with ignore_index") +
         words_if(program.splits_loss, ", two backward calls") +
         word_for(program.clipping, {"", ", clip_grad_norm_", ", clip_grad_norm_ of order infinity",
                                     ", clip_grad_value_", ", gradient_clipping"}) +
         word_for(program.guarded, {"", ", step only if sync_gradients()",
                                    ", step and clearing only if sync_gradients()"}) +
         word_for(program.clearing, {", optimizer.zero_grad()", ", optimizer.zero_grad(false)",
                                     ", model->zero_grad()"}) +
         (program.clears_first ? " before backward" : " after step");
}

}  // namespace

std::string text_of(const Launch& launch) {
  return word_for(launch.strategy, {"NO_SHARD", "SHARD_OPTIMIZER", "SHARD_GRAD_OP", "FULL_SHARD",
                                    "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"}) +
         words_if(launch.has_small_units, ", small units and buckets") +
         words_if(launch.overlaps, ", overlap") +
         words_if(launch.shards_checkpoints, ", SHARDED_STATE_DICT") +
         words_if(launch.saves_asynchronously, ", async_save");
}

std::string name_of(Precision precision) {
  return word_for(precision, {"float64", "float64 with the loss scaler", "bf16", "bf16 at o2",
                              "fp16", "fp16 at o2"});
}

std::string text_of(const Program& program) {
  std::string text = fmt::format(
      "launch: {}, {}\nmodel: an MLP{}{}; frozen and in no optimizer: [{}]\n"
      "optimizers: {}, {}{}\nloop: {}\n",
      name_of(program.precision), text_of(program.launch),
      words_if(program.has_batch_norm, " with BatchNorm"),
      word_for(program.average, {"", ", and a registered average", ", and a prepared average",
                                 ", and a target network"}),
      fmt::join(program.left_out, ", "),
      word_for(program.rule, {"SGD", "SGD with momentum", "Adam", "AdamW", "RMSprop"}),
      word_for(program.optimizers, {"one", "a second one for the head", "a GAN",
                                    "a GAN that freezes its critic for the generator's loss"}),
      words_if(program.has_scheduler, ", StepLR"), text_of_loop(program));
  for (size_t index = 0; const MicroBatch& batch : program.micro_batches) {
    text += fmt::format("{:3}: train on {} rows from sample {}", index++,
                        batch.rows.empty() ? std::to_string(batch.samples)
                                           : fmt::to_string(fmt::join(batch.rows, "+")),
                        batch.first_sample);
    if (batch.closes) {
      text += word_for(batch.ending, {"; update", "; gradients overflow on rank 0", "; skip step()",
                                      "; skip step() and zero_grad()"});
    }
    text += '\n';
    for (const Action& action : batch.then) text += fmt::format("     {}\n", text_of(action));
  }
  return text;
}

}  // namespace accel::tests::drawn
