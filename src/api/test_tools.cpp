#include <accel/detail/test_tools.hpp>

#include <accel/accelerator.hpp>

#include <dlfcn.h>

#include <cstring>

#include "base/environment.hpp"
#include "base/process.hpp"
#include "base/report.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "state/discovery.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::testing {
namespace {

// The command that was built or installed with this library, and otherwise the one on PATH.
std::string accel_command() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&accel_command), &library) != 0) {
    const auto folder = std::filesystem::absolute(library.dli_fname).parent_path();
    for (const char* relative : {"../bin/accel", "../../bin/accel"}) {
      if (exists(folder / relative)) return folder / relative;
    }
  }
  return "accel";
}

}  // namespace

RunResult run(const std::vector<std::string>& command, const RunOptions& options) {
  auto environment = detail::read_environment();
  for (const auto& [name, value] : options.environment) {
    environment.erase(name);
    if (value) environment[name] = *value;
  }
  auto captured = detail::capture(
      {.words = command, .environment = std::move(environment), .directory = options.directory},
      options.timeout, options.input);
  return {.exit_code = captured.exit_code,
          .timed_out = captured.timed_out,
          .output = std::move(captured.output),
          .errors = std::move(captured.errors)};
}

RunResult launch(int num_processes, const std::vector<std::string>& arguments,
                 const RunOptions& options) {
  std::vector<std::string> command{accel_command(), "launch", "--no_default_config",
                                   "--num_processes", std::to_string(num_processes)};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return run(command, options);
}

int free_port() { return detail::bind_loopback(0).port; }

}  // namespace accel::testing

namespace accel::detail {

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "accel-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot make {}: {}", name, std::strerror(errno));
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  remove_all(path_, ignored);
}

int launched_rank() { return discover_launch(read_environment()).rank; }
int launched_ranks() { return discover_launch(read_environment()).ranks; }

bool runs_slow_tests() {
  const std::string value = read_environment()["RUN_SLOW"];
  const auto wanted = value.empty() ? false : parse_boolean(value);
  if (!wanted) fail("RUN_SLOW is '{}', but must be true or false", printable(value));
  return *wanted;
}

std::string difference_between_ranks(const at::Tensor& tensor) {
  const auto tensors = Accelerator::instance().gather_object(std::vector{tensor});
  const auto bits = [](const at::Tensor& values) { return values.reshape(-1).view(at::kByte); };
  const at::Tensor& first = tensors[0];
  for (size_t rank = 1; rank < tensors.size(); ++rank) {
    const at::Tensor& other = tensors[rank];
    if (describe(other) != describe(first)) {
      return fmt::format("rank 0 holds {}, but rank {} holds {}", describe(first), rank,
                         describe(other));
    }
    if (!first.defined() || first.numel() == 0 || bits(other).equal(bits(first))) continue;
    const auto gap = (other.to(at::kComplexDouble) - first.to(at::kComplexDouble)).abs().max();
    return fmt::format("rank {} differs from rank 0 by up to {}", rank, gap.item<double>());
  }
  return {};
}

}  // namespace accel::detail
