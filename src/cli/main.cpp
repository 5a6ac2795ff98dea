// accel launch: starts a program's ranks through mpirun.
#include <unistd.h>
#include <yaml-cpp/yaml.h>

#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "base/machine.hpp"
#include "base/report.hpp"

namespace {

using accel::detail::fail;

struct Launch {
  int ranks = 0;
  std::vector<std::string> command;
};

void read_config(const std::string& path, Launch& launch) {
  for (const auto& entry : YAML::LoadFile(path)) {
    const auto key = entry.first.as<std::string>();
    const auto value = entry.second.as<std::string>("");
    if (key == "num_processes") {
      if (launch.ranks == 0) launch.ranks = entry.second.as<int>();
    } else if (key != "use_cpu" && (key != "distributed_type" || value != "MULTI_CPU")) {
      fail("{}: {}: {} is not supported", path, key, value);
    }
  }
}

Launch parse(std::span<char*> words) {
  if (words.empty() || std::string_view(words[0]) != "launch") {
    fail("usage: accel launch [--config_file F] [--num_processes N] PROGRAM ARGS...");
  }
  Launch launch;
  std::string config_file;
  size_t next = 1;
  for (; next + 1 < words.size() && words[next][0] == '-'; ++next) {
    const std::string_view flag = words[next];
    if (flag == "--num_processes") {
      launch.ranks = std::stoi(words[++next]);
    } else if (flag == "--config_file") {
      config_file = words[++next];
    } else if (flag != "--cpu" && flag != "--no_default_config") {
      fail("unknown flag {}", flag);
    }
  }
  if (!config_file.empty()) read_config(config_file, launch);
  launch.ranks = std::max(launch.ranks, 1);
  launch.command.assign(words.begin() + static_cast<std::ptrdiff_t>(next), words.end());
  if (launch.command.empty()) fail("name the program to launch");
  return launch;
}

}  // namespace

int main(int argc, char** argv) try {
  Launch launch = parse(std::span(argv, argc).subspan(1));
  const int threads = std::max(1, accel::detail::usable_cores() / launch.ranks);
  setenv("OMP_NUM_THREADS", std::to_string(threads).c_str(), 0);
  setenv("GLIBC_TUNABLES",
         "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=100000000000:glibc.malloc.mmap_"
         "threshold=33554432",
         0);
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "^tcp,ofi,uct,openib", 0);
  if (launch.ranks > 1) {
    launch.command.insert(launch.command.begin(),
                          {ACCEL_MPIEXEC, "--allow-run-as-root", "--oversubscribe", "--bind-to",
                           "none", "-n", std::to_string(launch.ranks)});
  }
  std::vector<char*> words;
  words.reserve(launch.command.size() + 1);
  for (auto& word : launch.command) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(words[0], words.data());
  fail("cannot start {}", words[0]);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}
