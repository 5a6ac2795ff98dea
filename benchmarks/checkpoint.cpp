// Times saving and loading the `big` workload with its AdamW state, in the working directory.
// peers/checkpoint.py does the same with Accelerate.
#include <accel/accelerator.hpp>

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "workload.hpp"

namespace {

// The slowest rank's time, with nothing left for the disk to do from before.
double milliseconds(const std::function<void()>& work) {
  auto& accelerator = accel::Accelerator::instance();
  accelerator.wait_for_save();
  sync();
  accelerator.wait_for_everyone();
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

void write_and_sync(const at::Tensor& bytes) {
  const int file = open("raw", O_WRONLY | O_CREAT | O_EXCL, 0600);
  for (std::span rest(bytes.const_data_ptr<uint8_t>(), bytes.numel()); !rest.empty();) {
    const ssize_t count = write(file, rest.data(), rest.size());
    if (count <= 0) throw std::runtime_error("cannot write");
    rest = rest.subspan(count);
  }
  if (fsync(file) != 0 || close(file) != 0) throw std::runtime_error("cannot sync");
}

enum class Part : std::uint8_t { Save, Load, AsyncSave };

void run(Part part) {
  const bool in_background = part == Part::AsyncSave;
  accel::Accelerator accelerator({.async_save = in_background});
  const Workload work = make_workload("big");
  torch::optim::AdamW adamw(work.model->parameters(), 1e-3);
  const auto [model, optimizer] = accelerator.prepare(work.model, adamw);
  const auto report = [](std::string_view name, const std::function<void()>& timed) {
    fmt::print("{}={}\n", name, milliseconds(timed));
  };
  if (part == Part::Load) return report("load", [&] { accelerator.load_state(); });
  accelerator.backward(example::token_loss(model(work.inputs), work.targets));
  optimizer.step();
  optimizer.zero_grad();
  const auto save = [&] { accelerator.save_state(); };
  if (in_background) {
    report("first_stall", save);
    return report("stall", save);
  }
  report("save", save);
  uintmax_t size = 0;
  for (const auto& file : std::filesystem::directory_iterator("checkpoints/checkpoint_0"))
    size += file.file_size();
  const auto bytes =
      at::randint(256, {accelerator.is_main_process() ? static_cast<int64_t>(size) : 0}, at::kByte);
  report("raw", [&] {
    if (accelerator.is_main_process()) write_and_sync(bytes);
  });
}

}  // namespace

int main() try {
  torch::set_num_threads(1);
  for (const Part part : {Part::Save, Part::Load, Part::AsyncSave}) run(part);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
