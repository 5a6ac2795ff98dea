// What the checks that are always on add to a step of the MLP: the exchange that opens each
// collective, the watch's threads, the comparison of replicas and the look for a changed model.
#include <accel/accelerator.hpp>

#include <fmt/format.h>

#include <ctime>

#include "api/runtime.hpp"
#include "timing.hpp"
#include "workload.hpp"

namespace {

double cpu_milliseconds(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return (1e3 * static_cast<double>(time.tv_sec)) + (1e-6 * static_cast<double>(time.tv_nsec));
}

double time_of_other_threads() {
  return cpu_milliseconds(CLOCK_PROCESS_CPUTIME_ID) - cpu_milliseconds(CLOCK_THREAD_CPUTIME_ID);
}

}  // namespace

int main() try {
  torch::set_num_threads(1);
  accel::Accelerator accelerator;
  const accel::detail::Runtime& runtime = *accel::detail::live_runtime();
  accel::detail::Communicator& ranks = *runtime.job.world;
  const Workload work = make_workload("mlp");
  torch::optim::AdamW adamw(work.model->parameters(), 1e-3);
  const auto model = accelerator.prepare(work.model);
  const auto optimizer = accelerator.prepare(adamw);

  double steps = 0;
  const int64_t earlier_checks = ranks.operations();
  const double earlier_time = time_of_other_threads();
  const double step = median_milliseconds(1000, [&] {
    accelerator.backward(example::token_loss(model(work.inputs), work.targets));
    optimizer.step();
    optimizer.zero_grad();
    ++steps;
  });
  const double threads = (time_of_other_threads() - earlier_time) / steps;
  const double checks = static_cast<double>(ranks.operations() - earlier_checks) / steps;
  const double check = median_milliseconds(10'000, [&] {
    const accel::detail::AtCallSite here(std::source_location::current());
    ranks.require_same(fmt::format("optimizer.step(), with the learning rate {}", 1e-3));
  });
  // Most updates compare nothing, so this takes the mean over a whole period.
  constexpr int period = 256;
  const double replicas =
      median_milliseconds(9,
                          [&] {
                            for (int update = 0; update < period; ++update) {
                              runtime.follow_changes(accel::detail::Arrival::BeforeForward);
                              runtime.follow_changes(accel::detail::Arrival::AfterForward);
                              runtime.step->check_before_update();
                              runtime.step->check_after_update();
                            }
                          }) /
      period;
  fmt::print("step={} checks={} check={} threads={} replicas={} percent={}\n", step, checks, check,
             threads, replicas, 100 * ((checks * check) + threads + replicas) / step);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
