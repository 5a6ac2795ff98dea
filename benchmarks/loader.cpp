// Times a prepared DataLoader with nothing else in the loop. peers/loader.py does the first three
// with PyTorch's DataLoader under Accelerate.
//
//     loader tensors WORKERS        The images as one tensor
//     loader memory WORKERS         The same through a dataset's get()
//     loader files WORKERS FOLDER   Each file is a label's byte and an image's 3 x 32 x 32 bytes
//     loader resume SAMPLES         In one process, with a checkpoint in the working directory
#include <accel/accelerator.hpp>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include "timing.hpp"

namespace {

constexpr int64_t images_in_memory = 16384;
constexpr int64_t image_bytes = 3L * 32 * 32;

struct ImagesInMemory {
  torch::Tensor images = torch::rand({images_in_memory, 3, 32, 32});
  torch::Tensor labels = torch::randint(10, {images_in_memory}, torch::kLong);

  [[nodiscard]] size_t size() const { return images.size(0); }
  [[nodiscard]] torch::data::Example<> get(size_t index) const {
    return {images[static_cast<int64_t>(index)], labels[static_cast<int64_t>(index)]};
  }
};

struct ImageFiles {
  std::vector<std::filesystem::path> paths;

  [[nodiscard]] size_t size() const { return paths.size(); }
  [[nodiscard]] std::pair<torch::Tensor, int64_t> get(size_t index) const {
    std::array<uint8_t, 1 + image_bytes> record{};
    const int file = open(paths[index].c_str(), O_RDONLY);
    const ssize_t count = read(file, record.data(), record.size());
    close(file);
    if (count != std::ssize(record))
      throw std::runtime_error("cannot read " + paths[index].string());
    return {torch::from_blob(&record[1], {3, 32, 32}, torch::kByte).to(torch::kFloat), record[0]};
  }
};

template <typename Dataset>
void time_batches(Dataset dataset, int64_t workers) {
  accel::Accelerator accelerator;
  const auto loader = accelerator.prepare(accel::DataLoader(
      std::move(dataset), {.batch_size = 64, .shuffle = true, .num_workers = workers}));
  const double epoch = median_milliseconds(5, [&] {
    for ([[maybe_unused]] const auto& batch : loader) {
    }
  });
  fmt::print("ms={}\n", epoch / static_cast<double>(loader.size()));
}

// Each sample is its own index.
struct WatchedIndices {
  const std::vector<bool>* consumed;
  int64_t* read_again;

  [[nodiscard]] size_t size() const { return consumed->size(); }
  [[nodiscard]] int64_t get(size_t index) const {
    if ((*consumed)[index]) ++*read_again;
    return static_cast<int64_t>(index);
  }
};

double peak_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return 1024 * static_cast<double>(usage.ru_maxrss);
}

void time_resume(int64_t samples) {
  std::vector<bool> consumed(samples);
  int64_t read_again = 0;
  const auto prepare = [&](accel::Accelerator& accelerator) {
    return accelerator.prepare(accel::DataLoader(WatchedIndices{&consumed, &read_again},
                                                 {.batch_size = 1024, .shuffle = true}));
  };
  double bytes_before = 0;
  torch::Tensor expected;
  {
    accel::Accelerator accelerator;
    bytes_before = peak_bytes();
    const auto loader = prepare(accelerator);
    auto batch = loader.begin();
    for (int64_t count = 0;; ++batch) {
      for (const int64_t index : std::span(batch->const_data_ptr<int64_t>(), batch->numel()))
        consumed[index] = true;
      count += batch->numel();
      if (count >= samples / 2) break;
    }
    accelerator.save_state();
    expected = *++batch;
  }

  accel::Accelerator accelerator;
  const auto start = std::chrono::steady_clock::now();
  const auto loader = prepare(accelerator);
  accelerator.load_state();
  const torch::Tensor first = *loader.begin();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  if (!first.equal(expected)) throw std::runtime_error("the resumed loader gave another batch");
  fmt::print("read_again={} ms={} bytes_per_sample={}\n", read_again, time.count(),
             (peak_bytes() - bytes_before) / static_cast<double>(samples));
}

}  // namespace

int main(int argc, char** argv) try {
  torch::set_num_threads(1);
  torch::manual_seed(0);
  const std::string_view mode = argc > 1 ? argv[1] : "";
  if (mode == "tensors" && argc == 3) {
    const ImagesInMemory data;
    time_batches(torch::data::Example<>(data.images, data.labels), std::stoll(argv[2]));
  } else if (mode == "memory" && argc == 3) {
    time_batches(ImagesInMemory(), std::stoll(argv[2]));
  } else if (mode == "files" && argc == 4) {
    ImageFiles files{{std::filesystem::directory_iterator(argv[3]), {}}};
    std::ranges::sort(files.paths);
    time_batches(std::move(files), std::stoll(argv[2]));
  } else if (mode == "resume" && argc == 3 && std::stoll(argv[2]) >= 4096) {
    time_resume(std::stoll(argv[2]));
  } else {
    throw std::invalid_argument(
        "usage: loader tensors WORKERS | memory WORKERS | files WORKERS FOLDER | resume SAMPLES "
        "(at least 4096)");
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
