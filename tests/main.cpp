// accel_tests [SOURCE] [--on=DEVICE] [GoogleTest flags] runs the tests of one source file, such as
// data/loader_test.cpp. ctest starts one job per file, so no test can be left unregistered.
//
// DEVICE is cpu, one_gpu (which the ranks share), one_gpu_with_nccl, gpus (one each),
// one_simulated_gpu or simulated_gpus.
#include <accel/testing.hpp>

#include <fmt/format.h>

#include "support/gpu/simulated_gpu.hpp"

namespace {

std::string filter_for(std::string_view source) {
  const auto& tests = *testing::UnitTest::GetInstance();
  std::string filter;
  for (int index = 0; index < tests.total_test_suite_count(); ++index) {
    const auto& suite = *tests.GetTestSuite(index);
    for (int member = 0; member < suite.total_test_count(); ++member) {
      const auto& test = *suite.GetTestInfo(member);
      if (std::string_view(test.file()).ends_with(fmt::format("tests/{}", source))) {
        filter += fmt::format("{}.{}:", suite.name(), test.name());
      }
    }
  }
  return filter;
}

// Lets ranks that share a GPU use NCCL, which refuses that only within a host. Their kernels then
// wait for each other's turns on the GPU, which is slow.
void pose_as_separate_hosts() {
  setenv("NCCL_HOSTID", fmt::format("host{}", accel::detail::launched_rank()).c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
}

// Returns false if this machine lacks it.
bool choose_device(std::string_view name) {
  const int ranks = accel::detail::launched_ranks();
  setenv("ACCEL_DEVICE", name == "cpu" ? "cpu" : "cuda", 1);
  if (name.starts_with("one_")) setenv("ACCEL_GPU_IDS", "0", 1);
  at::globalContext().setAllowTF32CuDNN(false);  // The oracles have all of float32's bits.
  if (name == "one_gpu" || name == "one_gpu_with_nccl") {
    if (!accel::is_cuda_available()) return false;
    if (name != "one_gpu") pose_as_separate_hosts();
    return true;
  }
  if (name == "gpus") return accel::is_cuda_available() && accel::detail::gpus()->count() >= ranks;
  if (name == "one_simulated_gpu" || name == "simulated_gpus") {
    accel::tests::simulate_gpus(ranks);
  } else if (name != "cpu") {
    throw std::invalid_argument("no such device");
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) try {
  testing::InitGoogleTest(&argc, argv);
  // LibTorch's store looks up the name of every address, even the loopback one. This keeps glibc
  // from asking a DNS server.
  setenv("RES_OPTIONS", "attempts:0", 1);
  constexpr std::string_view device_flag = "--on=";
  std::string_view device = "cpu";
  for (const std::string_view word : std::span(argv, argc).subspan(1)) {
    if (word.starts_with(device_flag)) {
      device = word.substr(device_flag.size());
      continue;
    }
    testing::GTEST_FLAG(filter) = filter_for(word);
    if (testing::GTEST_FLAG(filter).empty()) throw std::invalid_argument("that file has no tests");
  }
  if (!choose_device(device)) {
    std::puts("This machine has too few GPUs.");
    return 77;
  }
  return accel::testing::run_all_tests();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
