// accel run-rank: sets up one rank's process, relays its signals and output, and reports its end.
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "base/machine.hpp"
#include "base/report.hpp"
#include "base/roll_call.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "cli/failure_mark.hpp"
#include "cli/job_command.hpp"
#include "cli/rank_output.hpp"
#include "cli/standard_input.hpp"
#include "config/reading/flags.hpp"

namespace accel::detail {
namespace {

struct Seat {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t local_rank = 0;
  int64_t local_ranks = 1;
};

Seat find_seat(const Environment& environment) {
  const auto read = [&](const std::string& name, int64_t fallback) {
    const auto found = environment.find(name);
    return found == environment.end() ? fallback : parse_integer(found->second).value_or(fallback);
  };
  const bool own = environment.contains("ACCEL_RANKS");
  return {.rank = read(own ? "ACCEL_RANK" : "OMPI_COMM_WORLD_RANK", 0),
          .ranks = read(own ? "ACCEL_RANKS" : "OMPI_COMM_WORLD_SIZE", 1),
          .local_rank = read(own ? "LOCAL_RANK" : "OMPI_COMM_WORLD_LOCAL_RANK", 0),
          .local_ranks = read(own ? "LOCAL_WORLD_SIZE" : "OMPI_COMM_WORLD_LOCAL_SIZE", 1)};
}

void set_variables(Environment& environment, const Config& config, const Seat& seat) {
  // For scripts that were written for torchrun.
  environment["RANK"] = std::to_string(seat.rank);
  environment["WORLD_SIZE"] = std::to_string(seat.ranks);
  environment["LOCAL_RANK"] = std::to_string(seat.local_rank);
  environment["LOCAL_WORLD_SIZE"] = std::to_string(seat.local_ranks);

  if (const Value* threads = config.find("num_cpu_threads_per_process")) {
    environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = threads->text;
  }
  const int64_t share = std::max<int64_t>(1, usable_cores() / seat.local_ranks);
  environment.emplace("OMP_NUM_THREADS", std::to_string(share));
  // By default glibc hands large freed blocks back, so each step faults their pages in again.
  environment.emplace("GLIBC_TUNABLES",
                      "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=100000000000:"
                      "glibc.malloc.mmap_threshold=33554432");
}

void report_failure(const Seat& seat, int status, const std::string& token) {
  write_all(STDERR_FILENO, fmt::format("accel: rank {} on {} {}\n", seat.rank, host_name(),
                                       describe_ending(status)));
  if (!token.empty()) write_all(STDERR_FILENO, failure_mark(token, exit_code_of(status)));
}

bool is_order_to_abort(const signalfd_siginfo& signal, pid_t launcher) {
  return signal.ssi_signo == SIGTERM && std::cmp_equal(signal.ssi_pid, launcher);
}

int watch(Parent& parent, const Seat& seat, pid_t launcher, const std::string& token) {
  bool stopping = false;
  bool is_reprieved = false;
  std::set<int> pending;
  for (;;) {
    const auto signal = parent.wait();
    if (const auto status = parent.status()) {
      if (*status != 0 && !stopping) report_failure(seat, *status, token);
      return exit_code_of(*status);
    }
    if (!signal) continue;
    const auto number = static_cast<int>(signal->ssi_signo);
    if (is_order_to_abort(*signal, launcher)) return 128 + SIGKILL;
    // The program is in this group, so it has had the terminal's signals itself.
    const bool typed = signal->ssi_code == SI_KERNEL;
    stopping = stopping || typed || number == stop_request;
    if (number == reprieve_toggle) {
      is_reprieved = !is_reprieved;
    } else if (!typed) {
      pending.insert(number == stop_request ? SIGTERM : number);
    }
    std::erase_if(pending, [&](int held) {
      if (is_reprieved && !parent.children_survive(held)) return false;
      parent.signal_children(held);
      return true;
    });
  }
}

}  // namespace

// mpirun's SIGKILL can come before the rank's descendants have been ended. So its child is only a
// stand-in, and the work is done in a session that its signals do not reach.
int stand_in_command(Words words) {
  const pid_t launcher = getppid();
  Command command{.words = {own_path(), "run-rank"},
                  .environment = read_environment(),
                  .death_signal = SIGTERM,
                  .own_session = true};
  command.words.insert(command.words.end(), words.begin(), words.end());
  release_from_loopback(command.environment);
  const std::string token = variable_or_empty(command.environment, failure_token_variable);
  Parent parent({command}, reprieve_toggle);
  for (;;) {
    const auto signal = parent.wait();
    if (const auto status = parent.status()) {
      report_killed_helper(command, *status);
      if (WIFSIGNALED(*status))
        write_all(STDERR_FILENO, failure_mark(token, exit_code_of(*status)));
      return exit_code_of(*status);
    }
    // mpirun may start ranks from a thread that then ends, so a death signal would come too early.
    if (getppid() != launcher || (signal && is_order_to_abort(*signal, launcher))) {
      parent.signal_children(SIGTERM);
    } else if (signal) {
      const auto number = static_cast<int>(signal->ssi_signo);
      parent.signal_children(number == SIGTERM ? stop_request : number);
    }
  }
}

int run_rank_command(Words words) {
  const pid_t launcher = getppid();
  const Arguments arguments = parse_arguments(unshield(words));
  const Config& config = arguments.config;
  Command command{.words = arguments.program, .environment = read_environment()};
  const Seat seat = find_seat(command.environment);
  if (seat.ranks > 1) set_reporting_rank(static_cast<int>(seat.rank));
  set_variables(command.environment, config, seat);
  const std::string token = command.environment[failure_token_variable];
  command.environment.erase(failure_token_variable);
  if (config.is_true("enable_cpu_affinity")) bind_to_share(seat.local_rank, seat.local_ranks);

  std::array relays{make_relay(config, STDOUT_FILENO, seat.rank, seat.local_rank),
                    make_relay(config, STDERR_FILENO, seat.rank, seat.local_rank)};
  const File input = seat.rank == 0 ? fetch_input(command.environment) : File();
  command.environment.erase(input_variable);
  command.streams = {input.get(), relays[0].writer.get(), relays[1].writer.get()};
  Pipe roll_call;
  command.environment[roll_call_variable] = roll_call_address(roll_call);
  Parent parent({command}, reprieve_toggle);
  bool has_met_others = false;
  parent.read_from(std::move(roll_call.reader), [&](std::string_view answers) {
    for (size_t index = 0; index < answers.size(); ++index) {
      const std::string_view answer = answers.substr(index, 1);
      has_met_others = has_met_others || answer == has_connected;
      if (!token.empty()) write_all(STDERR_FILENO, note_mark(token, answer));
    }
  });
  for (Relay& relay : relays) {
    relay.writer = File();
    if (relay.reader) parent.read_from(std::move(relay.source), relay.reader);
  }
  const int code = watch(parent, seat, launcher, token);
  if (code == 0 && !has_met_others && !token.empty()) {
    write_all(STDERR_FILENO,
              note_mark(token, fmt::format("rank {} on {}", seat.rank, host_name())));
  }
  return code;
}

}  // namespace accel::detail
