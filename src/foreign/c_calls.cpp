// The calls of <accel/accel.h>: they check pointers, and turn exceptions into a status.
#include <accel/accel.h>

#include <c10/util/ScopeExit.h>

#include <cfenv>

#include "base/report.hpp"
#include "foreign/trainers.hpp"
#include "torch_internals/tensors.hpp"

namespace {

using accel::detail::fail;
using accel::detail::HostArray;
using accel::detail::require_on_all_ranks;
using accel::detail::Trainer;
using accel::detail::Trainers;

thread_local std::string last_error;

// It is not destroyed at exit, which may come after the host's MPI_Finalize.
std::unique_ptr<Trainers>& trainers() {
  static auto* const owner = new std::unique_ptr<Trainers>();
  return *owner;
}

accel_status failed(accel_status status, std::string_view message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

accel_status guarded(c10::function_ref<void()> work) noexcept {
  // Simulations often trap on infinities and NaN, which LibTorch's kernels produce by design.
  std::fenv_t hosts{};
  std::feholdexcept(&hosts);
  const auto restore = c10::make_scope_exit([&] { std::fesetenv(&hosts); });
  try {
    work();
    return ACCEL_OK;
  } catch (const accel::Mismatch& error) {
    return failed(ACCEL_MISMATCH, error.what());
  } catch (const accel::Damage& error) {
    return failed(ACCEL_DAMAGE, error.what());
  } catch (const accel::RankLost& error) {
    return failed(ACCEL_RANK_LOST, error.what());
  } catch (const c10::Error& error) {
    return failed(ACCEL_ERROR, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return failed(ACCEL_ERROR, error.what());
  } catch (...) {
    return failed(ACCEL_ERROR, "accel: something threw an exception of an unknown type");
  }
}

Trainers& living_trainers() {
  if (!trainers()) fail("no trainer is alive. Create one first.");
  return *trainers();
}

Trainer& trainer_of(const accel_trainer* handle) {
  Trainer* trainer = trainers() ? trainers()->find(handle) : nullptr;
  if (trainer == nullptr) fail("the trainer {}", handle == nullptr ? "is NULL" : "was destroyed");
  return *trainer;
}

// Collective.
const char* agreed_text(std::string_view call, const char* text) {
  require_on_all_ranks(call, [&] {
    if (text == nullptr || *text == 0) fail("{} needs a path", call);
  });
  return text;
}

// The arrays of one call. Making it is collective, so a rank with a bad array stops all ranks.
struct Arguments {
  Arguments(std::string_view call, const accel_array* arrays, int count, const accel_array* last,
            const char* name) {
    require_on_all_ranks(call, [&] {
      if (count < 1) fail("{} was given {} inputs, but needs 1 or more", call, count);
      if (arrays == nullptr) fail("the inputs are NULL");
      for (int index = 0; index < count; ++index)
        inputs.push_back(HostArray(&arrays[index], fmt::format("input {}", index)).read());
      other = std::make_unique<HostArray>(last, name);
    });
  }

  Trainer::Inputs inputs;
  /// The target or the output.
  std::unique_ptr<HostArray> other;
};

accel_status create(std::optional<int> communicator, const char* model_file, const char* config,
                    accel_trainer** result) {
  return guarded([&] {
    if (result == nullptr) fail("the place for the new trainer is NULL");
    *result = nullptr;
    if (!trainers()) trainers() = std::make_unique<Trainers>(communicator);
    const auto disconnect = c10::make_scope_exit([] {
      if (trainers()->empty()) trainers().reset();
    });
    *result = reinterpret_cast<accel_trainer*>(&trainers()->add(communicator, model_file, config));
  });
}

template <typename Read>
auto read_from(const accel_trainer* handle, Read read) {
  std::invoke_result_t<Read, const Trainer&> value = -1;
  guarded([&] { value = read(trainer_of(handle)); });
  return value;
}

const accel::Mesh& mesh() { return living_trainers().accelerator().state().mesh; }

}  // namespace

const char* accel_last_error() { return last_error.c_str(); }

accel_status accel_trainer_create(const char* model_file, const char* config,
                                  accel_trainer** trainer) {
  return create(std::nullopt, model_file, config, trainer);
}

accel_status accel_trainer_create_on(int communicator, const char* model_file, const char* config,
                                     accel_trainer** trainer) {
  return create(communicator, model_file, config, trainer);
}

accel_status accel_trainer_destroy(accel_trainer* trainer) {
  return guarded([&] {
    if (trainer == nullptr) return;
    const Trainer& destroyed = trainer_of(trainer);
    trainers()->remove(destroyed);
    if (!trainers()->empty()) return;
    const auto last = std::move(trainers());
    last->accelerator().end_training();
  });
}

int accel_trainer_data_size(const accel_trainer* trainer) {
  return read_from(trainer, [](const Trainer&) { return mesh().data_size(); });
}

int accel_trainer_data_rank(const accel_trainer* trainer) {
  return read_from(trainer, [](const Trainer&) { return mesh().data_rank(); });
}

int64_t accel_trainer_steps(const accel_trainer* trainer) {
  return read_from(trainer, [](const Trainer& living) { return living.steps; });
}

accel_status accel_trainer_train(accel_trainer* trainer, const accel_array* inputs, int input_count,
                                 const accel_array* target, double* loss) {
  return guarded([&] {
    Trainer& living = trainer_of(trainer);
    const Arguments given("accel_trainer_train()", inputs, input_count, target, "the target");
    trainers()->train(living, [&] {
      const double mean = living.train(given.inputs, given.other->read());
      if (loss != nullptr) *loss = mean;
    });
  });
}

accel_status accel_trainer_evaluate(accel_trainer* trainer, const accel_array* inputs,
                                    int input_count, const accel_array* target, double* loss) {
  return guarded([&] {
    Trainer& living = trainer_of(trainer);
    const Arguments given("accel_trainer_evaluate()", inputs, input_count, target, "the target");
    const double mean = living.evaluate(given.inputs, given.other->read());
    if (loss != nullptr) *loss = mean;
  });
}

accel_status accel_trainer_predict(accel_trainer* trainer, const accel_array* inputs,
                                   int input_count, const accel_array* output) {
  return guarded([&] {
    Trainer& living = trainer_of(trainer);
    const Arguments given("accel_trainer_predict()", inputs, input_count, output, "the output");
    given.other->write(living.predict(given.inputs));
  });
}

accel_status accel_trainer_forward(accel_trainer* trainer, const accel_array* inputs,
                                   int input_count, const accel_array* output) {
  return guarded([&] {
    Trainer& living = trainer_of(trainer);
    const Arguments given("accel_trainer_forward()", inputs, input_count, output, "the output");
    given.other->write(living.forward(given.inputs));
  });
}

accel_status accel_trainer_backward(accel_trainer* trainer, const accel_array* gradient) {
  return guarded([&] {
    Trainer& living = trainer_of(trainer);
    at::Tensor values;
    require_on_all_ranks("accel_trainer_backward()", [&] {
      const at::Tensor& output = living.open_output();
      if (!output.defined()) fail("accel_trainer_backward() needs accel_trainer_forward() first");
      values = HostArray(gradient, "the gradient").read();
      if (values.sizes() != output.sizes()) {
        fail("the gradient is {}, but the output was {}", accel::detail::describe(values),
             accel::detail::describe(output));
      }
    });
    trainers()->train(living, [&] { living.backward(values); });
  });
}

accel_status accel_trainer_save_model(accel_trainer* trainer, const char* folder) {
  return guarded([&] {
    Trainer& living = trainer_of(trainer);
    living.save_model(agreed_text("accel_trainer_save_model()", folder));
  });
}

accel_status accel_trainer_load_model(accel_trainer* trainer, const char* path) {
  return guarded([&] {
    Trainer& living = trainer_of(trainer);
    living.load_model(agreed_text("accel_trainer_load_model()", path));
  });
}

accel_status accel_save_state(const char* folder) {
  return guarded(
      [&] { living_trainers().accelerator().save_state(folder == nullptr ? "" : folder); });
}

accel_status accel_load_state(const char* folder) {
  return guarded(
      [&] { living_trainers().accelerator().load_state(folder == nullptr ? "" : folder); });
}

accel_status accel_resume(int* found) {
  return guarded([&] {
    const bool has_loaded = living_trainers().accelerator().resume();
    if (found != nullptr) *found = has_loaded ? 1 : 0;
  });
}

accel_status accel_register_for_checkpointing(const accel_array* array) {
  return guarded(
      [&] { living_trainers().register_array(HostArray(array, "the registered array")); });
}

accel_status accel_init_trackers(const char* project_name) {
  return guarded([&] {
    if (project_name == nullptr) fail("the project's name is NULL");
    living_trainers().accelerator().init_trackers(project_name);
  });
}

accel_status accel_log(const char* name, double value) {
  return guarded([&] {
    if (name == nullptr) fail("the name to log is NULL");
    living_trainers().accelerator().log({{name, value}});
  });
}
