#include "optim/initial_rates.hpp"

#include <map>
#include <mutex>

#include "optim/optimizer_state.hpp"

namespace accel::detail {
namespace {

// Nothing tells when an optimizer dies, and the next may take its address. So a record holds only
// while both the default rate and the group's are still the recorded ones.
struct ScaledRate {
  std::optional<double> default_rate;
  double initial = 0;
  double scaled = 0;
};

std::mutex scaled_rates_mutex;
std::map<std::pair<const void*, size_t>, ScaledRate> scaled_rates;

}  // namespace

double initial_rate(const torch::optim::Optimizer& optimizer, size_t group) {
  const double rate = optimizer.param_groups()[group].options().get_lr();
  const std::scoped_lock lock(scaled_rates_mutex);
  const auto found = scaled_rates.find({&optimizer, group});
  const bool holds = found != scaled_rates.end() && found->second.scaled == rate &&
                     found->second.default_rate == rate_of(optimizer.defaults());
  return holds ? found->second.initial : rate;
}

void note_scaled_rate(const torch::optim::Optimizer& optimizer, size_t group, double initial,
                      double scaled) {
  const std::scoped_lock lock(scaled_rates_mutex);
  scaled_rates[{&optimizer, group}] = {
      .default_rate = rate_of(optimizer.defaults()), .initial = initial, .scaled = scaled};
}

}  // namespace accel::detail
