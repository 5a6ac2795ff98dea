#include "base/report.hpp"

#include <atomic>
#include <cstdio>
#include <utility>

#include "base/console.hpp"

namespace accel::detail {
namespace {

constexpr int no_rank = -1;
std::atomic<int> reporting_rank = no_rank;

std::string label() {
  const int rank = reporting_rank;
  return rank == no_rank ? "accel: " : fmt::format("accel (rank {}): ", rank);
}

}  // namespace

void set_reporting_rank(std::optional<int> rank) { reporting_rank = rank.value_or(no_rank); }

std::string labelled(std::string_view message) { return label().append(message); }

std::string_view without_label(std::string_view message) {
  const std::string own = label();
  return message.substr(message.starts_with(own) ? own.size() : 0);
}

void throw_error(std::string_view message) { throw Error(labelled(message)); }

void warn(std::string_view message) {
  write_line(stderr, fmt::format("{}warning: {}", label(), message));
}

void OneTimeWarning::operator()(std::string_view message) {
  if (!std::exchange(given_, true) && reporting_rank <= 0) warn(message);
}

std::string describe_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return text;
}

}  // namespace accel::detail

accel::Damage::Damage(std::string_view message) : Error(detail::labelled(message)) {}
