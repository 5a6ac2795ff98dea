#include "foreign/trainers.hpp"

#include "base/report.hpp"

namespace accel::detail {

Trainers::Trainers(std::optional<int> communicator)
    : communicator_(communicator),
      accelerator_(communicator ? std::make_unique<Accelerator>(LentCommunicator(*communicator))
                                : std::make_unique<Accelerator>()) {
  accelerator_->register_for_checkpointing(*this);
}

Trainer& Trainers::add(std::optional<int> communicator, const char* model_file,
                       const char* config) {
  if (communicator != communicator_)
    fail("a trainer on another communicator is alive. Pass the same one, or destroy that trainer.");
  require_on_all_ranks("accel_trainer_create()", [&] {
    if (model_file == nullptr || config == nullptr) fail("the model's file or the config is NULL");
  });
  return *living_.emplace_back(std::make_unique<Trainer>(*accelerator_, model_file, config));
}

Trainer* Trainers::find(const void* handle) const {
  const auto found = std::ranges::find(living_, handle, &std::unique_ptr<Trainer>::get);
  return found == living_.end() ? nullptr : found->get();
}

void Trainers::remove(const Trainer& trainer) {
  if (accumulating_ == &trainer) accumulating_ = nullptr;
  std::erase_if(living_, [&](const auto& living) { return living.get() == &trainer; });
}

void Trainers::train(const Trainer& trainer, c10::function_ref<void()> work) {
  if (accumulating_ && accumulating_ != &trainer) {
    fail(
        "another trainer has had only some of its {0} batches of gradient_accumulation_steps. Give "
        "one trainer {0} batches in a row.",
        accelerator_->gradient_accumulation_steps());
  }
  work();
  accumulating_ = accelerator_->sync_gradients() ? std::nullopt : std::optional(&trainer);
}

void Trainers::register_array(HostArray array) {
  accelerator_->register_for_checkpointing(arrays_.emplace_back(RegisteredArray{std::move(array)}));
}

StateDict Trainers::state_dict() const {
  StateDict state;
  for (const auto& trainer : living_)
    state.emplace(fmt::format("steps_{}", state.size()), trainer->steps);
  return state;
}

void Trainers::load_state_dict(const StateDict& state) {
  if (state.size() != living_.size())
    fail("the checkpoint has {} trainers, but this job has {}", state.size(), living_.size());
  for (size_t index = 0; index < living_.size(); ++index) {
    living_[index]->steps = state.at(fmt::format("steps_{}", index)).toInt();
    living_[index]->drop_open_output();
  }
  accumulating_.reset();
}

}  // namespace accel::detail
