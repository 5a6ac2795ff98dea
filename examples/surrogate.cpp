// A simulation that owns MPI, and trains a surrogate on some of its ranks while it runs.
//
//     mpirun -n 4 surrogate
//
// Each even rank solves the heat equation on random rods, and sends the results to the odd rank
// after it. The odd ranks together learn to skip the solver's steps.
#include <accel/mpi.hpp>

#include <iostream>

namespace {

constexpr int64_t rods = 32;
constexpr int64_t cells = 16;
constexpr int rounds = 300;
constexpr int values_per_round = 2 * rods * cells;

void simulate(int trainer) {
  torch::manual_seed(trainer);
  for (int round = 0; round < rounds; ++round) {
    const auto start = torch::randn({rods, cells});
    auto heat = start;
    for (int step = 0; step < 10; ++step)
      heat = (heat.roll(1, 1) + 2 * heat + heat.roll(-1, 1)) / 4;
    const auto pairs = torch::stack({start, heat});
    MPI_Send(pairs.data_ptr(), values_per_round, MPI_FLOAT, trainer, 0, MPI_COMM_WORLD);
  }
}

void train(MPI_Comm trainers, int simulator) {
  accel::Accelerator accelerator(accel::borrow(trainers));
  const torch::nn::Linear net(cells, cells);
  torch::optim::Adam adam(net->parameters(), 1e-2);
  auto [model, optimizer] = accelerator.prepare(net, adam);
  for (int round = 0; round < rounds; ++round) {
    auto pairs = torch::empty({2, rods, cells});
    MPI_Recv(pairs.data_ptr(), values_per_round, MPI_FLOAT, simulator, 0, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    pairs = pairs.to(accelerator.device());
    const auto loss = torch::mse_loss(model(pairs[0]), pairs[1]);
    accelerator.backward(loss);
    optimizer.step();
    optimizer.zero_grad();
    if (round == 0 || round == rounds - 1)
      accelerator.print("round", round, "loss", std::to_string(loss.item<double>()));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  int threads = 0;
  int rank = 0;
  int ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks % 2 != 0) throw std::invalid_argument("surrogate needs an even number of ranks");
  MPI_Comm team = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &team);
  rank % 2 == 0 ? simulate(rank + 1) : train(team, rank - 1);
  MPI_Comm_free(&team);
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
