// A training program for jobs_test.cpp to stop, kill and start again.
//
//     checkpoint_program UPDATES [full_disk|full_disk_exit|exit]
#include <unistd.h>

#include "formats/files.hpp"
#include "support/trainer.hpp"
#include "torch_internals/tensors.hpp"

int main(int argc, char** argv) try {
  const std::string mode = argc > 2 ? argv[2] : "";
  accel::Accelerator accelerator;
  accel::tests::Trainer trainer;
  accelerator.resume();
  const auto say = [&](const std::string& line) {
    if (accelerator.is_main_process()) std::cout << line << '\n' << std::flush;
  };
  say(fmt::format("start={} pid={}", trainer.updates, getpid()));
  if (mode.starts_with("full_disk")) {
    accel::detail::observe_file_changes([](const auto& change) {
      return change.kind == accel::detail::FileChange::Kind::Write ? ENOSPC : 0;
    });
  }
  trainer.train(std::stoll(argv[1]), [&] {
    accelerator.save_state();
    say(fmt::format("saved={}", trainer.updates));
  });
  if (mode.ends_with("exit")) std::exit(0);
  uint64_t digest = 0;
  for (const auto& [name, tensor] : trainer.state())
    digest = (digest * 31) + accel::detail::digest(tensor);
  say(fmt::format("digest={}", digest));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
