#include "support/checks.hpp"

#include <fstream>

#include "api/runtime.hpp"

namespace accel::tests {

using ::testing::AssertionFailure;
using ::testing::AssertionSuccess;

AssertionResult contains(std::string_view text, Fragments fragments) {
  for (const std::string_view fragment : fragments) {
    if (text.find(fragment) == std::string_view::npos) {
      return AssertionFailure() << "'" << fragment << "' is not in:\n" << text;
    }
  }
  return AssertionSuccess() << "found in:\n" << text;
}

AssertionResult refuses(const std::function<void()>& work, Fragments fragments) {
  try {
    work();
  } catch (const Error& error) {
    return contains(error.what(), fragments);
  }
  return AssertionFailure() << "nothing was thrown";
}

AssertionResult close(const at::Tensor& actual, const at::Tensor& expected, double tolerance) {
  if (!actual.defined() || !expected.defined()) {
    if (actual.defined() == expected.defined()) return AssertionSuccess();
    return AssertionFailure() << (actual.defined() ? "expected no tensor" : "there is no tensor");
  }
  if (actual.sizes() != expected.sizes()) {
    return AssertionFailure() << c10::str("shape ", actual.sizes(), ", not ", expected.sizes());
  }
  if (actual.numel() == 0) return AssertionSuccess();
  const auto wide = [](const at::Tensor& tensor) {
    return tensor.detach().cpu().to_dense().to(tensor.is_complex() ? at::kComplexDouble
                                                                   : at::kDouble);
  };
  const auto gap = (wide(actual) - wide(expected)).abs().max().item<double>();
  return AssertionResult(gap <= tolerance) << "off by " << gap << "; tolerance " << tolerance;
}

AssertionResult succeeded(const testing::RunResult& result) {
  return AssertionResult(result.exit_code == 0)
         << "exit code " << result.exit_code << (result.timed_out ? ", timed out\n" : "\n")
         << result.output << result.errors;
}

c10::Device device() {
  return detail::live_runtime() != nullptr ? Accelerator::instance().device() : at::kCPU;
}

at::Tensor on_device(const at::Tensor& tensor) { return tensor.to(device()); }

std::string errors_of(const std::function<void()>& work) {
  ::testing::internal::CaptureStderr();
  try {
    work();
  } catch (...) {
    std::cerr << ::testing::internal::GetCapturedStderr();
    throw;
  }
  return ::testing::internal::GetCapturedStderr();
}

Numbers numbers_of(const at::Tensor& tensor) {
  const auto flat = tensor.cpu().to(at::kLong).contiguous();
  return {flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel()};
}

Numbers count_to(int64_t end) { return numbers_of(at::arange(end)); }

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

void RankTest::restart(Options options) {
  if (!options.timeout) options.timeout = std::chrono::minutes(1);
  if (options.transport == Transport::Mpi && !is_mpi_available())
    options.transport = Transport::Store;
  accelerator.reset();
  accelerator = std::make_unique<Accelerator>(options);
  rank = accelerator->process_index();
  ranks = accelerator->num_processes();
  set_seed(0);
}

std::string FileTest::write(const std::string& name, std::string_view contents) {
  const auto path = temp_dir() / name;
  create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

}  // namespace accel::tests
