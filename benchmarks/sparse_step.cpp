// Times one step of a model with a sparse embedding of a million rows. peers/sparse_step.py does
// the same with PyTorch's DistributedDataParallel.
//
//     sparse_step sgd|sparse_adam
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include "timing.hpp"

namespace {

constexpr int64_t table_rows = 1'000'000;
constexpr int64_t table_width = 64;
constexpr int64_t batch_rows = 256;
constexpr int64_t lookups = 8;

// The mean over this many steps includes work that only every 256th step does.
constexpr int steps_per_run = 256;

double time_sparse_step(bool uses_adam) {
  using namespace torch::nn;
  accel::Accelerator accelerator;
  Embedding table(EmbeddingOptions(table_rows, table_width).sparse(true));
  Linear head(lookups * table_width, 1);
  const Sequential net(table, Flatten(), head);
  std::unique_ptr<torch::optim::Optimizer> of_table;
  if (uses_adam) {
    of_table = std::make_unique<accel::SparseAdam>(table->parameters());
  } else {
    of_table = std::make_unique<torch::optim::SGD>(table->parameters(), 0.01);
  }
  torch::optim::SGD of_head(head->parameters(), 0.01);
  const auto model = accelerator.prepare(net);
  const std::array optimizers{accelerator.prepare(*of_table), accelerator.prepare(of_head)};
  torch::manual_seed(accelerator.process_index());
  const auto run = [&] {
    for (int step = 0; step < steps_per_run; ++step) {
      const auto tokens = torch::randint(table_rows, {batch_rows, lookups}, torch::kLong);
      accelerator.backward(model(tokens).square().mean());
      for (const auto& optimizer : optimizers) {
        optimizer.step();
        optimizer.zero_grad();
      }
    }
  };
  return median_milliseconds(3, run) / steps_per_run;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view kind = argc == 2 ? argv[1] : "";
  if (kind != "sgd" && kind != "sparse_adam")
    throw std::invalid_argument("usage: sparse_step sgd|sparse_adam");
  torch::set_num_threads(1);
  fmt::print("ms={}\n", time_sparse_step(kind == "sparse_adam"));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
