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
  friend PlateauState reveal(Plateau& scheduler) {
    return {&(scheduler.*Best), &(scheduler.*BadEpochs), &(scheduler.*Cooldown),
            &(scheduler.*LastEpoch)};
  }
  friend torch::jit::Module& reveal(OutputArchive& archive) { return archive.*Written; }
  friend torch::jit::Module& reveal(InputArchive& archive) { return archive.*Read; }
};
PlateauState reveal(Plateau& scheduler);
torch::jit::Module& reveal(OutputArchive& archive);
torch::jit::Module& reveal(InputArchive& archive);

template struct Opener<&Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                       &Plateau::last_epoch, &OutputArchive::module_, &InputArchive::module_>;

}  // namespace

unsigned& step_count(LRScheduler& scheduler) { return scheduler.*&OpenScheduler::step_count_; }

std::vector<double> current_rates(const LRScheduler& scheduler) {
  return (scheduler.*&OpenScheduler::get_current_lrs)();
}

PlateauState state_of(Plateau& scheduler) { return reveal(scheduler); }
torch::jit::Module& entries_of(OutputArchive& archive) { return reveal(archive); }
torch::jit::Module& entries_of(InputArchive& archive) { return reveal(archive); }

}  // namespace accel::detail
