#include <fmt/format.h>

#include <sstream>

#include "drawn/runs.hpp"

namespace accel::tests::drawn {
namespace {

/// The error that rounding explains, as a part of `Expectation::scale`.
double tolerance_of(const Program& program) {
  if (program.is_exact()) return 1e-10;
  return program.mixed_precision() == PrecisionType::BF16 ? 0.04 : 0.006;
}

}  // namespace

std::string differences(const Program& program, const Seen& seen, const Expected& expected) {
  std::string text;
  for (const auto& [label, value] : seen) {
    if (!expected.contains(label)) text += fmt::format("{} should not exist\n", label);
  }
  for (const auto& [label, expectation] : expected) {
    const auto found = seen.find(label);
    const at::Tensor right = expectation.value.to(at::kDouble).flatten();
    if (found == seen.end() || found->second.numel() != right.numel()) {
      text += fmt::format("{} is missing, or has another size\n", label);
      continue;
    }
    const auto error = right.dist(found->second.to(at::kDouble).flatten()).item<double>();
    // The second term is for the rounding of the weights themselves.
    const double allowed = (tolerance_of(program) * expectation.scale) +
                           ((program.is_exact() ? 1e-14 : 3e-7) * right.norm().item<double>());
    if (error <= allowed) continue;
    text += fmt::format("{} is off by {:.3g}; rounding explains {:.3g}\n", label, error, allowed);
  }
  return text;
}

std::set<uint64_t> chosen_seeds(uint64_t count, const std::vector<uint64_t>& rare) {
  const char* variable = std::getenv("DRAWN_SEEDS");
  std::istringstream ranges(variable != nullptr ? variable : fmt::format("0-{}", count - 1));
  std::set<uint64_t> seeds;
  for (std::string range; std::getline(ranges, range, ',');) {
    const size_t dash = range.find('-');
    const uint64_t last = std::stoull(dash == std::string::npos ? range : range.substr(dash + 1));
    for (uint64_t seed = std::stoull(range); seed <= last; ++seed) seeds.insert(seed);
  }
  if (variable == nullptr) seeds.insert(rare.begin(), rare.end());
  return seeds;
}

}  // namespace accel::tests::drawn
