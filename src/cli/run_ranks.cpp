// accel run-ranks: starts `accel run-rank` for one or more ranks, and passes signals on to them.
//
// Without mpirun, it starts all ranks of this machine, which then meet in a store. Under mpirun it
// starts one, in a session that mpirun's SIGKILL does not reach, so that `run-rank` can still end
// the rank's descendants.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "base/variables.hpp"
#include "cli/failure_mark.hpp"
#include "cli/job_command.hpp"
#include "cli/parent.hpp"
#include "state/discovery.hpp"

namespace accel::detail {
namespace {

// A temporary folder. The ranks can do without one, so the path is empty if it cannot be made.
class JobFolder {
 public:
  JobFolder() {
    std::error_code error;
    path_ = std::filesystem::temp_directory_path(error) / "accel-XXXXXX";
    if (error || mkdtemp(path_.data()) == nullptr) path_.clear();
  }
  JobFolder(const JobFolder&) = delete;
  JobFolder& operator=(const JobFolder&) = delete;
  ~JobFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// Runs until a rank has failed or all have ended, and returns the exit code.
int relay_signals(const std::vector<Command>& ranks, pid_t launcher) {
  Parent parent(ranks, hold_stop_toggle);
  for (;;) {
    const auto signal = parent.wait();
    if (const auto status = parent.status()) {
      report_killed_helper(ranks[0], *status);
      const int code = exit_code_of(*status);
      const std::string token = variable_or_empty(ranks[0].environment, failure_token_variable);
      if (WIFSIGNALED(*status)) write_all(STDERR_FILENO, failure_mark(token, code));
      return code;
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

}  // namespace

int run_ranks_command(Words words) {
  const pid_t launcher = getppid();
  Command rank{.words = {own_path(), "run-rank"},
               .environment = read_environment(),
               .death_signal = SIGTERM};
  rank.words.insert(rank.words.end(), words.begin(), words.end());
  const auto first = integer_variable(rank.environment, "ACCEL_RANK");
  if (!first) {  // mpirun has started this process.
    rank.own_session = true;
    release_from_loopback(rank.environment);
    return relay_signals({rank}, launcher);
  }
  const JobFolder folder;
  rank.environment[job_folder_variable] = folder.path();
  const File nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  std::vector<Command> ranks(integer_variable(rank.environment, "LOCAL_WORLD_SIZE").value_or(1),
                             rank);
  for (int64_t local_rank = 0; local_rank < std::ssize(ranks); ++local_rank) {
    Command& command = ranks[local_rank];
    command.environment["ACCEL_RANK"] = std::to_string(*first + local_rank);
    command.environment["LOCAL_RANK"] = std::to_string(local_rank);
    if (local_rank > 0) command.streams[0] = nothing.get();
  }
  return relay_signals(ranks, launcher);
}

}  // namespace accel::detail
