// accel launch, and accel test, which launches a program of accel's own.
#include <thread>

#include "base/report.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "cli/job_command.hpp"
#include "cli/rank_output.hpp"
#include "cli/rendezvous.hpp"
#include "cli/supervisor.hpp"
#include "config/reading/render.hpp"
#include "config/reading/resolve.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view launch_help = R"(Usage: accel launch [FLAGS] PROGRAM [ARGUMENTS...]

Starts PROGRAM on each rank. A flag beats the config file. Flags take - or _ between words.

Settings:
  --config_file FILE                 Accelerate's YAML or JSON; by default its default_config.yaml
  --no_default_config                Reads no default file
  --strategy_file FILE               A Paddle auto-parallel strategy
  --dry_run                          Prints the command and each setting's origin; starts nothing
  -q, --quiet                        Hides notices about ignored keys

Ranks:
  --num_processes N                  Ranks over all machines
  --nproc_per_node N                 Ranks on each machine
  --num_machines N                   By default all of the hostfile or Slurm allocation
  --mpirun_hostfile FILE             Lines of `HOST slots=N`. ACCEL_FORWARD_ENV=NAME,... sends
                                     your own variables to those hosts
  --main_process_ip ADDRESS          Machine 0's, where each machine runs accel launch itself
  --machine_rank N                   This machine's number there, from 0
  --gpu_ids LIST                     The GPUs for each machine's ranks; by default all
  --cpu                              Trains on CPUs, and reads no default file
  --num_cpu_threads_per_process N    By default an even share of the cores
  --enable_cpu_affinity              Binds each rank to its share of the cores
  --shutdown_timeout SECONDS         How long ranks have to end after SIGTERM; default 30
  --max_restarts N                   Starts a job that fails again, up to N times

Output (STREAMS is 1 for output, 2 for errors, 3 for both, or per local rank 0:3,1:2):
  --log_dir FOLDER                   Appends to FOLDER/rank_N/stdout.log and stderr.log
  -t, --tee STREAMS                  Puts the rank before each line
  -r, --redirects STREAMS            Sends the streams only to the log files

Training:
  --gradient_accumulation_steps N    Micro-batches per update
  --gradient_clipping NORM           Clips the gradients before each step
  --timeout SECONDS                  How long a rank waits for the others; default 1800
  --debug                            Checks that replicas are identical and gradients finite

`accel config keys` lists all flags, Accelerate's and torchrun's among them.
)";

constexpr std::string_view test_help = R"(Usage: accel test [FLAGS]

Trains a small model on several ranks, and compares the result with one process's. It takes the flags
and config file of `accel launch`, and uses 2 ranks where those ask for one or do not say.
)";

// Accelerate takes a script in the working directory without "./".
void find_locally(std::string& program, const Environment& environment) {
  std::error_code ignored;
  if (program.find('/') == std::string::npos &&
      std::filesystem::is_regular_file(program, ignored)) {
    program.insert(0, "./");
  }
  find_program(program, environment);
}

void print_plan(const Config& config, const Placement& placement, const Command& command,
                Words program, const Environment& environment) {
  std::vector<std::string> words;
  for (const auto& [name, value] : environment) {
    if (!command.environment.contains(name)) words.insert(words.end(), {"-u", name});
  }
  for (const auto& [name, value] : command.environment) {
    const auto inherited = environment.find(name);
    if (inherited != environment.end() && inherited->second == value) continue;
    words.push_back(fmt::format("{}={}", name, value));
  }
  if (!words.empty()) words.insert(words.begin(), "env");
  words.insert(words.end(), command.words.begin(), command.words.end());
  fmt::print("On {} rank(s) of {} machine(s):\n  {}\nThe command:\n  {}\nThe settings:\n{}",
             placement.ranks, placement.machines, shell_quoted(program), shell_quoted(words),
             render_settings(config));
}

// The fault that ended the last attempt may still keep a host out of reach. Such tries would use up
// all restarts within a second, so they do not count.
Ending start_again(const Config& config, const Placement& placement, const Command& command) {
  constexpr Seconds longest_pause(4);  // A signal waits for its end.
  const Seconds grace(config.number("shutdown_timeout"));
  const auto deadline = std::chrono::steady_clock::now() + Seconds(config.number("timeout"));
  for (Seconds pause(1);; pause = std::min(2 * pause, longest_pause)) {
    const Ending ending = supervise(command, placement, grace);
    if (ending.exit_code == 0 || ending.was_asked_for || ending.has_started_ranks ||
        placement.starter != Starter::Mpirun || placement.machines == 1 ||
        std::chrono::steady_clock::now() > deadline) {
      return ending;
    }
    fmt::print(stderr, "accel: no rank could be started, so it is tried again in {:g} s\n",
               pause.count());
    std::this_thread::sleep_for(pause);
  }
}

int run_job(const Config& config, const Placement& placement, Command command) {
  const int64_t most = config.integer("max_restarts");
  for (int64_t restarts = 0;; ++restarts) {
    command.environment["ACCEL_RESTART_COUNT"] = std::to_string(restarts);
    const Ending ending =
        restarts == 0 ? supervise(command, placement, Seconds(config.number("shutdown_timeout")))
                      : start_again(config, placement, command);
    if (ending.exit_code == 0 || ending.was_asked_for || restarts == most) return ending.exit_code;
    fmt::print(stderr, "accel: the job failed, so restart {} of {} begins\n", restarts + 1, most);
  }
}

int launch(Arguments arguments, const Resolved& resolved, const Environment& environment) {
  const Config& config = resolved.config;
  fail_on(resolved.refusals);
  check_output_settings(config);
  Placement placement = place_ranks(config, environment);
  const auto tell = [&](std::string_view notice) {
    if (!config.is_true("quiet")) fmt::print(stderr, "accel: notice: {}\n", notice);
  };
  if (!placement.leads) {
    tell("Slurm's task 0 starts the ranks of all machines, so this one ends");
    return 0;
  }
  for (const std::string& notice : resolved.notices) tell(notice);

  if (!arguments.dry_run) find_locally(arguments.program[0], environment);
  if (!arguments.dry_run) meet_other_launchers(config, placement);
  const BoundPort reserved = placement.starter == Starter::Own ? bind_loopback(0) : BoundPort();
  Command command = job_command(config, placement, arguments.program, environment, reserved.port);
  if (arguments.dry_run) {
    print_plan(config, placement, command, arguments.program, environment);
    return 0;
  }
  return run_job(config, placement, std::move(command));
}

}  // namespace

int launch_command(Words words) {
  const Arguments arguments = parse_arguments(words);
  if (arguments.help) {
    fmt::print("{}", launch_help);
    return 0;
  }
  if (arguments.program.empty()) fail("name the program to launch. See accel launch --help.");
  const Environment environment = read_environment();
  return launch(arguments, resolve(arguments, environment), environment);
}

int test_command(Words words) {
  Arguments arguments = parse_arguments(words);
  if (arguments.help) {
    fmt::print("{}", test_help);
    return 0;
  }
  if (!arguments.program.empty()) fail("accel test takes no program. See accel test --help.");
  arguments.program = {(own_path().parent_path() / ACCEL_SELF_TEST).lexically_normal()};
  const Environment environment = read_environment();
  Resolved resolved = resolve(arguments, environment);
  Config& config = resolved.config;
  // What a DeepSpeed or Megatron config says of the user's program does not hold for this one.
  for (const Key& key : all_keys()) {
    if (key.row->reaches_ranks && !key.section->path.empty()) config.unset(key);
  }
  if (config.integer("num_processes") < 2 && config.integer("num_machines") < 2 &&
      config.find("nproc_per_node") == nullptr && config.find("gpu_ids") == nullptr &&
      config.find("mpirun_config.hostfile") == nullptr) {
    config.unset(key_named("num_processes"));
    config.set(key_named("nproc_per_node"), "2", {.place = "accel test"});
  }
  return launch(arguments, resolved, environment);
}

}  // namespace accel::detail
