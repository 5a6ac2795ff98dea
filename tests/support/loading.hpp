// Loaders whose samples are their own numbers.
#pragma once

#include "support/checks.hpp"

namespace accel::tests {

using NumberLoader = DataLoader<at::Tensor>;

class LoaderTest : public RankTest {
 protected:
  template <typename Data>
  NumberLoader prepare(Data data, const DataLoaderOptions& options) {
    return accelerator->prepare(DataLoader(std::move(data), options));
  }

  /// What this rank is given in one pass, padding included.
  static Numbers own_pass(const NumberLoader& loader) {
    Numbers seen;
    for (const auto& batch : loader) std::ranges::copy(numbers_of(batch), std::back_inserter(seen));
    return seen;
  }

  /// The real samples of all ranks in one pass, in the epoch's order.
  Numbers whole_pass(const NumberLoader& loader) {
    Numbers seen;
    for (const auto& batch : loader) {
      std::ranges::copy(numbers_of(accelerator->gather_for_metrics(batch)),
                        std::back_inserter(seen));
    }
    return seen;
  }
};

inline Numbers sorted(Numbers numbers) {
  std::ranges::sort(numbers);
  return numbers;
}

}  // namespace accel::tests
