#include "torch_internals/private_members.hpp"

namespace accel::detail {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

struct OpenScheduler : LRScheduler {
  using LRScheduler::get_current_lrs;
  using LRScheduler::step_count_;
};

// An explicit instantiation may name private members. If one is renamed, this fails to compile.
template <auto Best, auto BadEpochs, auto Cooldown, auto LastEpoch, auto Written, auto Read>
struct Opener {
  friend PlateauState open(Plateau& scheduler) {
    return {&(scheduler.*Best), &(scheduler.*BadEpochs), &(scheduler.*Cooldown),
            &(scheduler.*LastEpoch)};
  }
  friend torch::jit::Module& open(OutputArchive& archive) { return archive.*Written; }
  friend torch::jit::Module& open(InputArchive& archive) { return archive.*Read; }
};
PlateauState open(Plateau& scheduler);
torch::jit::Module& open(OutputArchive& archive);
torch::jit::Module& open(InputArchive& archive);

template struct Opener<&Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                       &Plateau::last_epoch, &OutputArchive::module_, &InputArchive::module_>;

}  // namespace

unsigned& step_count(LRScheduler& scheduler) { return scheduler.*&OpenScheduler::step_count_; }

std::vector<double> current_rates(const LRScheduler& scheduler) {
  return (scheduler.*&OpenScheduler::get_current_lrs)();
}

PlateauState state_of(Plateau& scheduler) { return open(scheduler); }
torch::jit::Module& entries_of(OutputArchive& archive) { return open(archive); }
torch::jit::Module& entries_of(InputArchive& archive) { return open(archive); }

}  // namespace accel::detail
