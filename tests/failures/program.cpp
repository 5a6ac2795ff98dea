// A training program in which the last rank misbehaves after the second update.
//
//     failing_program UPDATES FAULT
//
// With the fault "place", it only says which rank it is.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <random>

#include "support/trainer.hpp"
#include "torch_internals/tensors.hpp"

namespace {

using namespace std::chrono_literals;
using accel::Accelerator;

void say(const std::string& line) { std::cout << line + '\n' << std::flush; }

void note_the_time() {
  std::ofstream("fault_time") << std::chrono::steady_clock::now().time_since_epoch().count();
}

struct Returned {};

void misbehave(Accelerator& accelerator, std::string_view fault) {
  note_the_time();
  if (fault == "throw" || fault == "terminate") throw std::runtime_error("the planted cause");
  if (fault == "return") throw Returned();
  if (fault == "exit") std::exit(0);
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "sigterm") std::raise(SIGTERM);
  if (fault == "gather" || fault == "uncaught")
    static_cast<void>(accelerator.gather(at::ones({3})));
  if (fault == "hang") std::this_thread::sleep_for(10min);
  if (fault == "slow") std::this_thread::sleep_for(6500ms);
  // NOLINTNEXTLINE(*-command-processor): as a program would start its evaluation.
  if (fault == "shell" && std::system(std::getenv("ACTION")) != 0) std::exit(3);
  if (fault == "fork") {
    const pid_t child = fork();
    if (child == 0) {
      std::destroy_at(&accelerator);  // As exit() does with a static one.
      std::exit(0);
    }
    int status = -1;
    if (waitpid(child, &status, 0) != child || status != 0) std::exit(3);
  }
}

// Waits until the test has removed the file "paused".
void pause_first_attempt() {
  if (std::getenv("ACCEL_RESTART_COUNT") != std::string_view("0")) return;
  std::ofstream("paused").close();
  while (std::filesystem::exists("paused")) std::this_thread::sleep_for(10ms);
}

// In each of the first $KILLS attempts, some rank is killed at some time after some update.
class RandomKill {
 public:
  RandomKill(const Accelerator& accelerator, int64_t start) {
    const int attempt = std::stoi(std::getenv("ACCEL_RESTART_COUNT"));
    std::mt19937 random(attempt);
    const auto draw = [&](int end) { return std::uniform_int_distribution(0, end - 1)(random); };
    const bool is_victim = draw(accelerator.num_processes()) == accelerator.process_index();
    if (attempt < std::stoi(std::getenv("KILLS")) && is_victim) update_ = start + 1 + draw(6);
    delay_ = std::chrono::microseconds(draw(5000));
  }

  void after(int64_t update) {
    if (update != update_) return;
    killer_ = std::jthread([delay = delay_] {
      std::this_thread::sleep_for(delay);
      kill(getpid(), SIGKILL);
    });
  }

 private:
  int64_t update_ = -1;
  std::chrono::microseconds delay_{};
  std::jthread killer_;
};

void tell(const Accelerator& accelerator, std::string_view name, uint64_t value) {
  if (accelerator.is_main_process()) say(fmt::format("{}={}", name, value));
}

void train(int64_t updates, std::string_view fault) {
  Accelerator accelerator;
  if (fault == "place")
    return say(
        fmt::format("place={}/{}", accelerator.process_index(), accelerator.num_processes()));
  accel::tests::Trainer trainer;
  accelerator.resume();
  std::ofstream("processes", std::ios::app) << fmt::format("{} {}\n", getpid(), getppid());
  tell(accelerator, "start", trainer.updates);
  std::optional<RandomKill> kills;
  if (fault == "random_kills") kills.emplace(accelerator, trainer.updates);
  const bool may_stop = fault == "sigterm" || fault == "stoppable";
  try {
    trainer.train(updates, [&] {
      if (kills) kills->after(trainer.updates);
      tell(accelerator, "update", trainer.updates);
      const bool stops = may_stop && accelerator.should_stop();
      if (stops || ((kills || fault.starts_with("saves")) && trainer.updates % 3 == 0)) {
        accelerator.save_state();
        tell(accelerator, "saved", trainer.updates);
      }
      if (stops) throw Returned();
      if (fault == "saves_and_pauses" && trainer.updates == 7 && accelerator.is_main_process())
        pause_first_attempt();
      if (trainer.updates == 2 && accelerator.is_last_process()) misbehave(accelerator, fault);
    });
  } catch (const Returned&) {
    return;
  }
  uint64_t digest = 0;
  for (const auto& [name, tensor] : trainer.state()) {
    digest = (digest * 31) + accel::detail::digest(tensor);
  }
  tell(accelerator, "digest", digest);
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(*-exception-escape): two faults are just that.
  if (argc != 3) return 2;
  if (argv[2] == std::string_view("absent") && accel::detail::launched_rank() == 1) return 0;
  if (argv[2] == std::string_view("absent")) note_the_time();
  if (argv[2] == std::string_view("terminate") || argv[2] == std::string_view("uncaught")) {
    train(std::stoll(argv[1]), argv[2]);
  }
  try {
    train(std::stoll(argv[1]), argv[2]);
  } catch (const std::exception& error) {
    if (dynamic_cast<const accel::RankLost*>(&error) != nullptr) say("caught RankLost");
    std::cerr << std::string(error.what()) + '\n';
    return 1;
  }
}
