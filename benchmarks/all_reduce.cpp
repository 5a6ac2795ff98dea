// Times a float32 sum over the ranks with each transport. peers/all_reduce.py does so with Gloo.
//
//     all_reduce BYTES
#include <fmt/format.h>
#include <mpi.h>
#include <torch/torch.h>

#include "comm/mpi/connection.hpp"
#include "comm/shm/shared_window_communicator.hpp"
#include "timing.hpp"

int main(int argc, char** argv) try {
  using namespace accel::detail;
  if (argc != 2) throw std::invalid_argument("usage: all_reduce BYTES");
  const int count = std::stoi(argv[1]) / 4;
  const int repeats = std::clamp((1 << 27) / count, 10, 1000);
  torch::set_num_threads(1);

  start_mpi();
  const auto mpi = connect_mpi(std::nullopt, std::make_shared<Watch>(std::chrono::minutes(1)));
  const auto shared = make_shared_window_communicator(mpi, mpi->host());
  const auto in_window = shared->allocate(count, torch::kFloat);
  const auto ordinary = torch::zeros({count});
  const auto time = [&](const std::function<void()>& work) {
    return median_milliseconds(repeats, work);
  };
  const double window = time([&] { shared->all_reduce(in_window, ReduceOp::Sum); });
  const double staged = time([&] { shared->all_reduce(ordinary, ReduceOp::Sum); });
  const double plain = time([&] {
    MPI_Allreduce(MPI_IN_PLACE, ordinary.data_ptr(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  });
  fmt::print("window={} staged={} mpi={}\n", window, staged, plain);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
