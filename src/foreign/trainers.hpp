// The living trainers of a process, and the Accelerator that they share.
#pragma once

#include <list>

#include "foreign/trainer.hpp"

namespace accel::detail {

class Trainers {
 public:
  /// Collective. `communicator` is the Fortran handle of an MPI communicator.
  explicit Trainers(std::optional<int> communicator);

  [[nodiscard]] Accelerator& accelerator() const { return *accelerator_; }
  [[nodiscard]] bool empty() const { return living_.empty(); }

  /// Collective.
  Trainer& add(std::optional<int> communicator, const char* model_file, const char* config);
  /// Null unless `handle` is the address of a living trainer.
  [[nodiscard]] Trainer* find(const void* handle) const;
  void remove(const Trainer& trainer);

  /// Runs `work`, which gives `trainer` one micro-batch. The Accelerator has one accumulation
  /// window, so this throws while another trainer's is open.
  void train(const Trainer& trainer, c10::function_ref<void()> work);

  void register_array(HostArray array);

  /// For checkpoints: the trainers' counts of steps.
  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  struct RegisteredArray {
    HostArray array;

    [[nodiscard]] StateDict state_dict() const { return {{"values", array.read().cpu().clone()}}; }
    void load_state_dict(const StateDict& state) const {
      array.write(state.at("values").toTensor());
    }
  };

  std::optional<int> communicator_;
  std::list<RegisteredArray> arrays_;
  std::unique_ptr<Accelerator> accelerator_;
  std::vector<std::unique_ptr<Trainer>> living_;
  /// Null once that trainer is destroyed.
  std::optional<const Trainer*> accumulating_;
};

}  // namespace accel::detail
