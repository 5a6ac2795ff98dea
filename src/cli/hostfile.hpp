#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace accel::detail {

struct Host {
  std::string name;
  int64_t slots = 0;
};

/// Reads Open MPI's and DeepSpeed's `host slots=N`, or MPICH's `host:N`. A line without a number is
/// one slot, and a host's lines add up. Throws unless there is at least one host.
std::vector<Host> read_hostfile(const std::filesystem::path& path);

}  // namespace accel::detail
